"""What is worked out once from a published model, and then kept in the cache folder."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from xxhash import xxh3_64_hexdigest

from pgfsl.errors import InputError
from pgfsl.files import cache_dir
from pgfsl.tensor_files import read_tensors, write_tensors

Contents = tuple[dict[str, Tensor], dict[str, Any]]  # tensors, and a JSON header


def kept(kind: str, key: Any, make: Callable[[], Contents]) -> Contents:
    """Returns what ``make`` gave for this JSON ``key``, and calls it only if that is not kept."""
    if (contents := read_kept(kind, key)) is None:
        keep(kind, key, contents := make())
    return contents


def read_kept(kind: str, key: Any) -> Contents | None:
    """Returns None if the file is missing or damaged."""
    with suppress(InputError):
        return read_tensors(_path(kind, key), kind=kind, version=1)
    return None


def keep(kind: str, key: Any, contents: Contents) -> None:
    with suppress(InputError):  # a read-only cache only costs time
        write_tensors(_path(kind, key), *contents, kind=kind, version=1, overwrite=True)


def _path(kind: str, key: Any) -> Path:
    name = key if isinstance(key, str) else json.dumps(key)
    return cache_dir() / kind / f"{xxh3_64_hexdigest(name.encode())}.safetensors"
