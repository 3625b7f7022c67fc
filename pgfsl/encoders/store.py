"""The feature cache's folders, one per encoder: listing and clearing them. Imports no torch."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pgfsl.errors import InputError
from pgfsl.files import cache_dir, read_json, remove_stale_scratch, stored_format, writing
from pgfsl.row_cache import FORMAT, KEY_BYTES, locked


def features_dir() -> Path:
    """Returns the folder of cached features."""
    return cache_dir() / "features"


def list_cache() -> list[dict[str, Any]]:
    """Lists the cached features.

    Returns:
        For each encoder: its ``key``, ``backbone``, ``image_size`` and ``precision``, and how many
        ``images`` and ``bytes`` it holds. What a damaged ``about.json`` no longer says is None.
    """
    entries = []
    for folder in _table_folders(features_dir()):
        entry: dict[str, Any] = {"key": folder.name}
        entry |= dict.fromkeys(["backbone", "image_size", "precision"])
        with suppress(InputError):
            entry |= read_json(folder / "about.json", **FORMAT)
        key_bytes = max((file.stat().st_size for file in folder.glob("*.keys")), default=0)
        size = sum(file.stat().st_size for file in folder.iterdir())
        entries.append(entry | {"images": key_bytes // KEY_BYTES, "bytes": size})
    return entries


def clear_cache(names: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Deletes cached features. Datasets and model weights stay.

    Args:
        names: Backbones, or the starts of keys. Without any, all features go, with the
            embedded class names and the sketches by which copies are found.

    Returns:
        The deleted entries, as :func:`list_cache` gave them.
    """
    entries = list_cache()
    matches = {
        n: [e for e in entries if n == e["backbone"] or e["key"].startswith(n)] for n in names
    }
    for name, found in matches.items():
        if not (name and found):
            raise InputError(f"Nothing in the cache matches {name!r}; `pgfsl cache` lists it.")
    deleted = [e for e in entries if not names or any(e in found for found in matches.values())]
    folders = [features_dir() / entry["key"] for entry in deleted]
    if not names:
        folders += _table_folders(cache_dir() / "sketches")
    for folder in folders:
        with writing(folder), locked(folder):
            shutil.rmtree(folder)
    for file in () if names else (cache_dir() / "names").glob("*.safetensors"):
        if stored_format(file) == "names":
            file.unlink(missing_ok=True)
    remove_stale_scratch(cache_dir())
    for left in cache_dir().glob("validation-????????/"):  # by a killed run of pgfsl 0.1
        if not names and set(left.glob("*/")) == set(_table_folders(left)) != set():
            shutil.rmtree(left)
    return deleted


def _table_folders(parent: Path) -> list[Path]:
    """The folders in ``parent`` that pgfsl made, also those whose ``about.json`` is damaged."""
    return [
        folder
        for folder in sorted(parent.glob("*/"))
        if stored_format(folder / "about.json") == FORMAT["kind"]
        or any(keys.with_suffix(".rows").exists() for keys in folder.glob("*.keys"))
    ]
