"""Which device to use, and at what precision."""

from contextlib import AbstractContextManager

import torch

from pgfsl.errors import InputError
from pgfsl.ops.onednn import has_native_bf16


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """Chooses a device, and refuses one that does not exist.

    Args:
        name: Such as ``"cpu"`` or ``"cuda:1"``. By default the GPU, if there is one.

    Returns:
        The device.
    """
    available = torch.accelerator.current_accelerator(check_available=True)
    # Nothing has been measured on Apple's GPUs, so they have to be named.
    default = available if available and available.type != "mps" else "cpu"
    try:
        device = torch.device(name or default)
    except RuntimeError as error:
        raise InputError(f"Unknown device {name!r}; try cpu, cuda or cuda:1.") from error
    if device.type != "cpu":
        count = (
            torch.accelerator.device_count() if available and available.type == device.type else 0
        )
        if (device.index or 0) >= count:
            raise InputError(f"There is no device {device}: torch sees {count} of that type.")
    return device


def pick_precision(precision: str, device: torch.device) -> str:
    """The precision of what torch computes. Unless it is named, bf16 where that is native."""
    if precision in ("fp32", "bf16"):
        return precision
    return "bf16" if device.type == "cpu" and has_native_bf16() else "fp32"


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Returns ``tensor`` in float64: on its own device, or on the CPU if that is an Apple GPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Returns a context in which ``device`` computes at this ``precision``."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
