"""Lazy sequences of pictures."""

import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_128, xxh3_128_digest

from pgfsl.data.decode import decode
from pgfsl.errors import InputError, some
from pgfsl.mapped import shares_mapped_arrays


class Images(ABC):
    """A sequence of pictures that are read only when asked for.

    Make one with :func:`as_images`. Every method may be called from any thread.
    """

    has_pixels = True  # False where rows of features stand in for the pictures

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, i: int, min_size: int | None = None) -> Image.Image:
        """Decodes a picture.

        Args:
            i: The picture's position.
            min_size: As for :func:`load_image`.

        Returns:
            The picture, upright and in 8-bit RGB.
        """

    @abstractmethod
    def digest(self, i: int) -> bytes:
        """Hashes a picture's content, without decoding it if it is a file.

        Args:
            i: The picture's position.

        Returns:
            16 bytes.
        """

    @abstractmethod
    def name(self, i: int) -> str:
        """Names a picture for messages and exports.

        Args:
            i: The picture's position.

        Returns:
            Its path, if it has one.
        """

    def item(self, i: int) -> Any:
        """Gives what a picture was made from.

        Args:
            i: The picture's position.

        Returns:
            The path, array or other object that was given for it.
        """
        return self.load(i)

    def load_with_digest(self, i: int, min_size: int | None = None) -> tuple[Image.Image, bytes]:
        """Reads a picture once, for both its pixels and its digest.

        A file may change between :meth:`digest` and :meth:`load`. Whatever is cached must be keyed
        by this digest, which is that of the bytes that were decoded.

        Args:
            i: The picture's position.
            min_size: As for :meth:`load`.

        Returns:
            The picture and its digest.
        """
        return self.load(i, min_size), self.digest(i)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Images":
        """Selects pictures, without reading them.

        Args:
            indices: Their positions.

        Returns:
            A view of them, in that order.
        """
        return _View([self], np.asarray(indices, dtype=np.int64))


def as_images(items: Any, *, origin: str = "image") -> Images:
    """Wraps a sequence of pictures, without reading them.

    Args:
        items: Paths, files' bytes, PIL images or arrays; also a column of a DataFrame.
        origin: Those without a path are named ``origin #i``.

    Returns:
        The pictures.

    Example:
        >>> as_images([np.zeros((4, 6, 3), np.uint8)]).load(0).size
        (6, 4)
    """
    if isinstance(items, Images):
        return items
    if isinstance(items, str | bytes | os.PathLike | Image.Image):
        raise InputError("Expected a sequence of images but got a single one: put it in a list.")
    if hasattr(items, "iloc") and items.ndim == 2:
        if items.shape[1] != 1:
            raise InputError(f"Give the images' column, not a table of {some(items.columns)}.")
        items = items.iloc[:, 0]
    elif isinstance(items, np.ndarray) and items.dtype.kind in "OU" and items.shape[1:] == (1,):
        items = items[:, 0]
    if hasattr(items, "iloc") or not hasattr(items, "__getitem__"):  # pandas indexes by label
        items = list(items)
    return _Items(items, origin)


def concatenate(pieces: Sequence[Images]) -> Images:
    """Returns a view of several sequences of pictures, one after the other."""
    return _View(pieces, np.arange(sum(map(len, pieces))))


@shares_mapped_arrays
class _Items(Images):
    def __init__(self, items: Any, origin: str) -> None:
        self.items, self.origin = items, origin

    def __len__(self) -> int:
        return len(self.items)

    def load(self, i: int, min_size: int | None = None) -> Image.Image:
        item = self.items[int(i)]
        return decode(item, self._name(item, i), min_size)

    def digest(self, i: int) -> bytes:
        return _digest(*self._content(i))

    def load_with_digest(self, i: int, min_size: int | None = None) -> tuple[Image.Image, bytes]:
        content, name = self._content(i)
        return decode(content, name, min_size), _digest(content, name)

    def item(self, i: int) -> Any:
        return self.items[int(i)]

    def _content(self, i: int) -> tuple[Any, str]:
        """The bytes or pixels of item ``i``, and its name."""
        item = self.items[int(i)]
        name = self._name(item, i)
        if isinstance(item, str | os.PathLike):
            try:
                return Path(item).read_bytes(), name
            except OSError as error:
                raise InputError(f"Cannot read {name}: {error.strerror}") from error
        return decode(item, name) if isinstance(item, Image.Image) else item, name

    def name(self, i: int) -> str:
        return self._name(self.items[int(i)], i)

    def _name(self, item: Any, i: int) -> str:
        return os.fspath(item) if isinstance(item, str | os.PathLike) else f"{self.origin} #{i}"


def _digest(content: Any, name: str) -> bytes:
    if isinstance(content, bytes):
        return xxh3_128_digest(content)
    array = np.ascontiguousarray(content)
    if array.dtype.hasobject:
        raise InputError(f"{name} is not a path, a PIL image or an array of numbers.")
    state = xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    state.update(array.data)
    return state.digest()


class FeatureRows(_Items):
    """Stands in for the pictures of a set that has only their features."""

    has_pixels = False

    def __init__(self, features: np.ndarray) -> None:
        super().__init__(features, "row")

    def load(self, i: int, min_size: int | None = None) -> Image.Image:
        raise InputError("This needs pictures, but the data is an array of features.")

    load_with_digest = Images.load_with_digest


class _View(Images):
    """Chosen positions of several sequences laid end to end."""

    def __init__(self, pieces: Sequence[Images], indices: np.ndarray) -> None:
        self.pieces, self.indices = pieces, indices
        self.has_pixels = any(piece.has_pixels for piece in pieces if len(piece))
        self.starts = [0, *accumulate(map(len, pieces))]

    def __len__(self) -> int:
        return len(self.indices)

    def _find(self, i: int) -> tuple[Images, int]:
        position = int(self.indices[i])
        piece = bisect_right(self.starts, position) - 1
        return self.pieces[piece], position - self.starts[piece]

    def load(self, i: int, min_size: int | None = None) -> Image.Image:
        piece, j = self._find(i)
        return piece.load(j, min_size)

    def digest(self, i: int) -> bytes:
        piece, j = self._find(i)
        return piece.digest(j)

    def load_with_digest(self, i: int, min_size: int | None = None) -> tuple[Image.Image, bytes]:
        piece, j = self._find(i)
        return piece.load_with_digest(j, min_size)

    def name(self, i: int) -> str:
        piece, j = self._find(i)
        return piece.name(j)

    def item(self, i: int) -> Any:
        piece, j = self._find(i)
        return piece.item(j)

    def take(self, indices: Sequence[int] | np.ndarray) -> Images:
        return _View(self.pieces, self.indices[np.asarray(indices, dtype=np.int64)])
