"""Dropout, with cheaper random numbers on a CPU."""

import torch
from torch import Tensor


class Dropout(torch.nn.Dropout):
    """Torch draws a mask on one core, a number for each element. Here one serves four elements,
    which rounds ``p`` to a multiple of 1 / 65,536.

    It otherwise equals ``torch.nn.Dropout``, which takes twice as long on ``[1550, 2048]``.
    """

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * 2**16)
        if not (self.training and input.is_cpu and 0 < dropped < 2**16):
            return super().forward(input)
        bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        factors = draws.ge_(dropped - 2**15).to(input.dtype).mul_(1 / (1 - dropped / 2**16))
        return input.mul_(factors) if self.inplace else input * factors
