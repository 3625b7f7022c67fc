"""Which device to use, and at what precision."""

import os
from contextlib import AbstractContextManager

import torch

from pgfsl.errors import InputError
from pgfsl.ops.onednn import has_native_bf16

MAX_WORKERS = 16  # each holds two batches in memory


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
    return "bf16" if _multiplies_bf16(device) else "fp32"


def _multiplies_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return has_native_bf16()
    if not (ask := getattr(torch.get_device_module(device), "is_bf16_supported", None)):
        return False
    with torch.accelerator.device_index(device.index):  # it answers for the current card
        return ask(including_emulation=False)


def pick_workers(device: torch.device, workers: int | None = None) -> int:
    """Chooses how many workers prepare images ahead of a device.

    Args:
        device: A CPU gets none, since the model needs its cores.
        workers: The number, if the user gave one.

    Returns:
        For an accelerator, this process's share of the machine's cores less one, from 1 to 16.
    """
    if workers is not None or device.type == "cpu":
        return workers or 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(share - 1, 1), MAX_WORKERS)


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Returns ``tensor`` in float64: on its own device, or on the CPU if that is an Apple GPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Returns a context in which ``device`` computes at this ``precision``."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
