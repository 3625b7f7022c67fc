"""Progress bars, on standard error."""

import os
import sys

from tqdm import tqdm


def is_first_process() -> bool:
    """Tells whether this is the only process, or the first of a distributed job."""
    return os.environ.get("RANK", "0") == "0"


def is_only_process() -> bool:
    """Tells whether no launcher has started other processes beside this one."""
    return os.environ.get("WORLD_SIZE", "1") == "1"


def say(text: str) -> None:
    """Prints a line on standard error, in the first process only."""
    if is_first_process():
        print(text, file=sys.stderr)


def progress(label: str | None, total: int, *, unit: str, initial: int = 0) -> tqdm:
    """Creates a progress bar, which appears after a second and in the first process only.

    Args:
        label: What is being done, or None for no bar.
        total: How many units there are.
        unit: What one is called.
        initial: How many are already done.

    Returns:
        The bar, which is also a context manager.
    """
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        disable=label is None or not is_first_process(),
    )
