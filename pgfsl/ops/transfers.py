"""Sizes and indices between the host and an accelerator, without making the host wait.

Reading a value from a GPU (``int(x)``, ``x[mask]``, ``nonzero``) waits for all the work that is
queued there, which then runs dry. So sizes and indices are worked out on the host and uploaded, and
each remembers its host copy. On a CPU, every function here is the plain operation.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_HOST_COPIES = WeakIdKeyDictionary()  # device tensor: (its host copy, the versions of both)


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Equals ``tensor.to(device)``. It goes through pinned memory, and does not wait."""
    if tensor.device == device:
        return tensor
    device = torch.device(device)
    if not tensor.is_cpu or device.type in ("cpu", "mps"):  # Apple's GPUs share the host's memory
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()
    moved = pinned.to(device, non_blocking=True)
    if tensor.dtype in (torch.long, torch.bool):
        _remember(moved, pinned)
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """Equals ``tensor.cpu()``, without waiting if it was uploaded and has not changed since."""
    if tensor.is_cpu:
        return tensor
    copy, versions = _HOST_COPIES.get(tensor, (None, None))
    if copy is None or versions != _versions(tensor, copy):
        _remember(tensor, copy := tensor.cpu())
    return copy


def via_host(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Equals ``function(*tensors)`` for sizes and indices, but is computed on the host."""
    if tensors[0].is_cpu:
        return function(*tensors)
    return upload(function(*map(on_host, tensors)), tensors[0].device)


def nonzero(mask: Tensor) -> Tensor:
    """Equals ``mask.flatten().nonzero().view(-1)``."""
    return via_host(lambda mask: mask.flatten().nonzero().view(-1), mask)


def select(x: Tensor, mask: Tensor) -> Tensor:
    """Equals ``x[mask]``."""
    if x.is_cpu or not x.is_floating_point():
        return via_host(Tensor.__getitem__, x, mask)
    return x.flatten(0, mask.dim() - 1).index_select(0, nonzero(mask))


def download(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies tensors to the CPU, with one wait for all of them."""
    copies = {name: x.to("cpu", non_blocking=True) for name, x in tensors.items()}
    for device in {x.device for x in tensors.values() if not x.is_cpu}:
        torch.accelerator.synchronize(device)
    # A copy that does not wait lands in pinned memory, which is too scarce to hand on.
    return {name: x if tensors[name].is_cpu else x.clone() for name, x in copies.items()}


def _remember(tensor: Tensor, copy: Tensor) -> None:
    if versions := _versions(tensor, copy):
        _HOST_COPIES[tensor] = copy, versions


def _versions(*tensors: Tensor) -> list[int] | None:
    """Counts of in-place changes, or None where torch keeps none, as in inference mode."""
    if all(not x.is_inference() and hasattr(x, "_version") for x in tensors):
        return [x._version for x in tensors]
    return None
