"""Matrix products through oneDNN, by the operators that ``torch.compile`` emits for x86.

Eager torch multiplies floats with MKL, which is slower on AMD's processors with AVX-512. With AVX2
alone MKL is the faster, so there, and wherever else oneDNN does not suit, the ordinary way runs.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

OPERATORS = "_linear_pointwise", "_is_mkldnn_bf16_supported"
CAPABILITIES = ("AVX512",)  # with which oneDNN is used
MIN_FLOPS = 1 << 24  # multiplications, below which a kernel costs more to set up than it saves


def has_native_bf16() -> bool:
    """Whether the processor multiplies bfloat16 itself. False if torch cannot tell."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def is_x86() -> bool:
    """Whether the processor is an x86 with AVX2 or better."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _dtypes() -> tuple[torch.dtype, ...]:
    present = all(hasattr(torch.ops.mkldnn, name) for name in OPERATORS)
    suits = torch.backends.cpu.get_cpu_capability() in CAPABILITIES
    if not (suits and present and torch.backends.mkldnn.is_available()):
        return ()
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.float32, torch.bfloat16
    return (torch.float32,)


def _is_supported(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dim() == 2 and weight.dtype in _dtypes()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``."""
    if (
        torch.compiler.is_compiling()
        or not _is_supported(weight)
        or torch.is_autocast_enabled("cpu")
        or x.numel() * len(weight) < MIN_FLOPS
        or x.dtype != weight.dtype
    ):
        return torch.nn.functional.linear(x, weight, bias)
    if x.dim() == 2:  # not a view, whose change in place would cost copies in the backward pass
        return _Linear.apply(x, weight, bias)
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class Linear(torch.nn.Linear):
    """``torch.nn.Linear``, through :func:`linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        dense = weight.T.is_contiguous()  # with gaps, oneDNN takes a kernel 100 times slower
        weight = weight if dense else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs[0] else None,
            grad.T @ x if needs[1] else None,  # oneDNN would copy the transpose
            grad.sum(0) if needs[2] else None,
        )
