"""Tables on disk of one row per image, found by the image's digest. Imports no torch.

A folder has a table for each kind of row: ``<kind>.rows`` holds the raw rows and ``<kind>.keys``
the digest of each row's image. Both only grow, under a lock, and a row is on disk before its key
is. So a key always has its row, whenever a writer was killed.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pgfsl.files import stored_format, write_json, writing
from pgfsl.mapped import shares_mapped_arrays

KEY_BYTES = 16
FORMAT: dict[str, Any] = {"kind": "cache", "version": 1}
_KEY = np.dtype(f"V{KEY_BYTES}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the lock of a folder of tables. It lies beside the folder, which may be deleted."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        yield


@shares_mapped_arrays
@dataclass(frozen=True)
class MappedRows:
    """The rows of a memory-mapped table that belong to a set of images.

    Attributes:
        table: The whole table.
        rows: For each image, its row in ``table``, or -1 if it has none.
    """

    table: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.table.shape[1:])

    def __getitem__(self, images: np.ndarray) -> np.ndarray:
        return self.table.take(self.rows[images], axis=0)

    def spread(self, positions: np.ndarray, count: int) -> "MappedRows":
        """Places these rows at ``positions`` among ``count``. Any other is an ``IndexError``."""
        rows = np.full(count, len(self.table))
        rows[positions] = self.rows
        return MappedRows(self.table, rows)


class Table:
    """One table, which several processes may read and extend at once.

    Args:
        folder: Where its files are.
        kind: Their name.
        shape: The shape of a row.
        dtype: The type that rows are stored in.
        about: What the folder's ``about.json`` is to say of them.
    """

    def __init__(
        self, folder: Path, kind: str, shape: tuple[int, ...], dtype: type, about: dict[str, Any]
    ) -> None:
        self.folder, self.about = folder, about
        self.shape, self.dtype = shape, dtype
        self.row_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._rows, self._keys = self.folder / f"{kind}.rows", self.folder / f"{kind}.keys"
        self._row_of: dict[bytes, int] = {}
        self._indexed = 0  # how many keys are in _row_of, so that no call reads them again

    def __len__(self) -> int:
        if not (self._keys.exists() and self._rows.exists()):
            return 0
        keys, rows = self._keys.stat().st_size, self._rows.stat().st_size
        return min(keys // KEY_BYTES, rows // self.row_bytes)

    def find(self, digests: Sequence[bytes]) -> MappedRows:
        """Returns the rows that have these digests; ``rows`` is -1 for those not stored."""
        with ExitStack() as stack:
            with suppress(OSError):  # a read-only cache cannot be locked, and does not change
                stack.enter_context(locked(self.folder))
            if not (count := len(self)):
                self._row_of, self._indexed = {}, 0
                return MappedRows(np.empty((0, *self.shape), self.dtype), np.full(len(digests), -1))
            keys = np.asarray(np.memmap(self._keys, _KEY, "r", shape=(count,)))
            if (rows := self._look_up(keys, digests)) is None:
                self._row_of, self._indexed = {}, 0
                rows = self._look_up(keys, digests)
            assert rows is not None
            table = np.asarray(np.memmap(self._rows, self.dtype, "r", shape=(count, *self.shape)))
        return MappedRows(table, rows)

    def _look_up(self, keys: np.ndarray, digests: Sequence[bytes]) -> np.ndarray | None:
        """Each digest's row, or None if the table was cleared since its keys were indexed."""
        known = self._indexed
        if known > len(keys) or (known and self._row_of.get(keys[known - 1].item()) != known - 1):
            return None
        self._row_of.update(zip(keys[known:].tolist(), range(known, len(keys)), strict=True))
        self._indexed = len(keys)
        rows = np.array([self._row_of.get(digest, -1) for digest in digests], np.int64)
        found = rows >= 0
        return rows if (keys[rows[found]] == np.array(digests, _KEY)[found]).all() else None

    def append(self, digests: Sequence[bytes], rows: np.ndarray) -> None:
        """Stores ``rows``, of shape ``[len(digests), *shape]``."""
        with writing(self.folder), locked(self.folder):
            if stored_format(self.folder / "about.json") is None:
                header = {"format": FORMAT["kind"], "version": FORMAT["version"]}
                write_json(self.folder / "about.json", header | self.about)
            count = len(self)
            _write_at(self._keys, count * KEY_BYTES, b"")  # drops any key that has lost its row
            _write_at(self._rows, count * self.row_bytes, rows.astype(self.dtype).tobytes())
            _write_at(self._keys, count * KEY_BYTES, b"".join(digests))


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with path.open("ab") as file:
        if file.tell() != offset:
            file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
