"""The processes that ``torchrun`` or ``accelerate launch`` started; usually there is just one."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from pgfsl.devices import pick_device
from pgfsl.errors import InputError
from pgfsl.ops.transfers import upload
from pgfsl.progress import is_only_process

T = TypeVar("T")


class Processes:
    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = pick_device(device)
        with nullcontext() if is_only_process() else _stdout_to_stderr():
            self._state = PartialState(cpu=self.device.type == "cpu")
        self.rank, self.count = self._state.process_index, self._state.num_processes
        self.is_main = self.rank == 0
        if self.count > 1 and self.device.type != "cpu":
            self.device = self._state.device

    def share(self, items: Any) -> Any:
        """This process's part of a sequence or array."""
        return items[self.rank :: self.count]

    def map(self, work: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """``work`` of every item, in order. Each process does its share, and all get the whole."""
        numbered = [(i, work(items[i])) for i in self.share(range(len(items)))]
        return [result for _, result in sorted(gather_object(numbered), key=lambda pair: pair[0])]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do ``work`` once. Every process waits for it, and gets its result or its error."""

        def attempt(_: None) -> T | InputError:
            try:
                return work()
            except InputError as error:
                return error

        (outcome,) = self.map(attempt, [None])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        return reduce(value, "sum")

    def sum_gradients(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Add up the processes' gradients. One that none of them has stays None."""
        # Accelerate's DistributedDataParallel waits for a backward pass from every process, and
        # one has none to give when a batch has fewer episodes than there are processes.
        if self.count == 1:
            return
        parameters = list(parameters)
        own = torch.tensor([int(p.grad is not None) for p in parameters])
        used = self.sum(upload(own, self.device))
        parameters = [p for p, count in zip(parameters, used.tolist(), strict=True) if count]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        total = self.sum(torch.cat([grad.flatten() for grad in grads]))
        for p, grad in zip(parameters, total.split([p.numel() for p in parameters]), strict=True):
            p.grad = grad.view(p.shape)

    def average_batch_norm(self, model: torch.nn.Module) -> None:
        """Give every process the mean of their running statistics."""
        for name, buffer in model.named_buffers() if self.count > 1 else ():
            if name.endswith(("running_mean", "running_var")):
                buffer.copy_(reduce(buffer, "mean"))

    def wait(self) -> None:
        self._state.wait_for_everyone()

    def leave(self) -> None:
        """Waits for the others a last time. Each may then end, or go on alone."""
        self.wait()
        self._state.destroy_process_group()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """As it connects, torch 2.9's Gloo prints from C++ on standard output, which is for results."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
