"""Sends memory-mapped arrays to worker processes as their place in a file. Imports no torch.

A forked worker shares its parent's maps. One that is spawned, as on Windows and macOS and from
Python 3.14, is sent a pickle, into which NumPy would copy every byte.
"""

from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import numpy as np

Class = TypeVar("Class", bound=type)


def shares_mapped_arrays(cls: Class) -> Class:
    """Makes ``multiprocessing`` pickle the mapped arrays among a class's attributes by path.

    Other pickles and copies, which may outlive the files, still hold the numbers.
    """
    ForkingPickler.register(cls, lambda x: (object.__new__, (cls,), _by_path(vars(x))))
    return cls


class _Place(NamedTuple):
    """Where an array's bytes are. It is unpickled as that array."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, tuple(self)


def _open(path: str, offset: int, shape: Any, strides: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _by_path(value: Any) -> Any:
    if type(value) is dict:
        return {key: _by_path(item) for key, item in value.items()}
    if not (isinstance(value, np.ndarray) and value.ndim and value.size):
        return value
    root = value
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename) or root.mode == "c":  # copy on write
        return value
    offset = root.offset + value.ctypes.data - root.ctypes.data
    place = _Place(str(root.filename), offset, value.shape, value.strides, value.dtype)
    with suppress(OSError, TypeError, ValueError):  # the file may have been deleted or replaced
        if _open(*place)[[0, -1]].tobytes() == value[[0, -1]].tobytes():
            return place
    return value
