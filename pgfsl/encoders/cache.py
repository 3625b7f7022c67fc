"""Encodes each image once: features are kept on disk under the encoder's key and the image's."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pgfsl.data.images import Images
from pgfsl.data.sets import ImageSet
from pgfsl.encoders.encoder import DTYPES, Encoder, Plan, read_for
from pgfsl.encoders.store import features_dir
from pgfsl.errors import InputError, some
from pgfsl.methods.options import GLOBAL, PATCHES
from pgfsl.progress import progress, say
from pgfsl.row_cache import MappedRows, Table

if TYPE_CHECKING:
    from pgfsl.data.loader import Features


def cached_features(
    encoder: Encoder,
    data: ImageSet,
    only: np.ndarray | None = None,
    *,
    patches: bool = False,
    label: str | None = "images",
    root: Path | None = None,
) -> "Features":
    """Encodes the images that the cache lacks, and maps the tokens of all into memory.

    Args:
        encoder: The frozen backbone.
        data: The images. An unreadable one is an ``InputError``.
        only: Positions in ``data``. Just these images are encoded, and only they can be read.
        patches: Whether to give the patch tokens too.
        label: What the progress bar calls the images; None for no bar.
        root: A folder to use in the cache's place.

    Returns:
        Global tokens ``[images, d]`` and, if asked for, patch tokens ``[images, patches, d]``.

    Example:
        >>> encoder = Encoder(load_backbone("test_vit:random", 32))
        >>> cached_features(encoder, load_dataset("synthetic").test).pooled.shape[1]
        64
    """
    from pgfsl.data.loader import Features  # imports PyG, which the rest of this module does not

    kinds = {GLOBAL: GLOBAL, PATCHES: PATCHES} if patches else {GLOBAL: GLOBAL}
    sets = FeatureCache({encoder: kinds}, root).read_all(data, only, label)
    return Features(sets[GLOBAL], sets.get(PATCHES))


class FeatureCache:
    """The cache's tables for some feature sets, under the keys that their encoders have now."""

    def __init__(self, plan: Plan, root: Path | None = None) -> None:
        self.plan, self.tables = plan, {}
        for encoder, kinds in plan.items():
            folder, backbone = (root or features_dir()) / encoder.key, encoder.backbone
            about = {
                "backbone": backbone.name,
                "image_size": backbone.preprocess.size,
                "precision": encoder.precision,
            }
            if PATCHES in kinds.values():
                encoder.require_patches()
            for name, kind in kinds.items():
                self.tables[name] = Table(folder, kind, encoder.shapes[kind], DTYPES[kind], about)

    def read_all(
        self, data: ImageSet, only: np.ndarray | None, label: str | None
    ) -> dict[str, MappedRows]:
        """Each set's rows for the images ``only`` of ``data``, all of which must be readable."""
        only = np.arange(len(data)) if only is None else only
        images, digests = data.images.take(only), data.digests[only].tolist()
        sets, errors = self._read(images, dict(enumerate(digests)), label, stop_at_error=True)
        if errors:
            raise InputError(
                f"{some(errors.values(), 3).rstrip('.')}. The images encoded so far are kept; "
                "`pgfsl data check` lists all unreadable files."
            )
        return {name: rows.spread(only, len(data)) for name, rows in sets.items()}

    def read(
        self, images: Images, label: str | None
    ) -> tuple[dict[str, MappedRows], dict[int, InputError]]:
        """Each set's rows, one per readable image, and why each other image is unreadable."""
        digests, errors = {}, {}
        with progress(label and f"Hashing {label}", len(images), unit="image") as bar:
            for i in range(len(images)):
                try:
                    digests[i] = images.digest(i)
                except InputError as error:
                    errors[i] = error
                bar.update()
        sets, undecodable = self._read(images, digests, label, stop_at_error=False)
        return sets, dict(sorted((errors | undecodable).items()))

    def check_disk(self, digests: Sequence[bytes]) -> None:
        """Refuses, before any encoding, images whose features the cache's disk cannot hold."""
        distinct = list(set(digests))
        self._check_disk({name: table.find(distinct) for name, table in self.tables.items()})

    def _read(
        self, images: Images, digests: dict[int, bytes], label: str | None, *, stop_at_error: bool
    ) -> tuple[dict[str, MappedRows], dict[int, InputError]]:
        """Encodes until every image in ``digests`` has its rows or an error."""
        errors: dict[int, InputError] = {}
        unreadable: set[bytes] = set()
        while True:  # twice, unless a file changes or the cache is cleared meanwhile
            wanted = list(digests.values())
            found = {name: table.find(wanted) for name, table in self.tables.items()}
            lacking = np.any([rows.rows < 0 for rows in found.values()], axis=0)
            if not lacking.any() or (errors and stop_at_error):
                return found, errors
            positions = list(digests)
            # Equal files are encoded once, but each unreadable one gets an error in its own name.
            distinct = {
                row if wanted[row] in unreadable else wanted[row]: row
                for row in np.flatnonzero(lacking).tolist()
            }
            rows = np.array(list(distinct.values()))
            todo = {name: MappedRows(x.table, x.rows[rows]) for name, x in found.items()}
            self._check_disk(todo)
            indices = np.array(positions)[rows]
            absent = {name: set(indices[x.rows < 0].tolist()) for name, x in todo.items()}
            errors |= self._encode(images, digests, absent, label, stop_at_error)
            unreadable |= {digests[i] for i in errors if i in digests}
            digests = {i: digest for i, digest in digests.items() if i not in errors}

    def _encode(
        self,
        images: Images,
        digests: dict[int, bytes],
        absent: dict[str, set[int]],
        label: str | None,
        stop_at_error: bool,
    ) -> dict[int, InputError]:
        """Appends the ``absent`` images' rows, and corrects the ``digests`` of changed files."""
        needed = {
            encoder: indices
            for encoder, kinds in self.plan.items()
            if (indices := set().union(*(absent[name] for name in kinds)))
        }
        todo = sorted(set().union(*needed.values()))
        errors: dict[int, InputError] = {}
        with progress(label and f"Encoding {label}", len(todo), unit="image") as bar:
            for block in read_for(list(needed), images, todo, digests=True):
                for i, digest in zip(block.indices, block.digests, strict=True):
                    if digest != digests[i]:
                        say(f"{images.name(i)} has changed since it was first read.")
                        digests[i] = digest
                for (encoder, indices), pictures in zip(
                    needed.items(), block.pictures, strict=True
                ):
                    own = {
                        i: x for i, x in zip(block.indices, pictures, strict=True) if i in indices
                    }
                    tokens = encoder.embed(list(own.values()), set(self.plan[encoder].values()))
                    for name, kind in self.plan[encoder].items():
                        if new := [row for row, i in enumerate(own) if i in absent[name]]:
                            keys = [digests[i] for i in own if i in absent[name]]
                            self.tables[name].append(keys, tokens[kind][new])
                bar.update(len(block.indices) + len(block.errors))
                errors |= block.errors
                if errors and stop_at_error:
                    break
        return errors

    def _check_disk(self, found: dict[str, MappedRows]) -> None:
        lacking = {name: int((rows.rows < 0).sum()) for name, rows in found.items()}
        needed = sum(count * self.tables[name].row_bytes for name, count in lacking.items())
        folder = next(iter(self.tables.values())).folder
        disk = next(parent for parent in folder.absolute().parents if parent.exists())
        if needed > (free := shutil.disk_usage(disk).free):
            raise InputError(
                f"The features of {max(lacking.values()):,} images need {needed / 1e9:.1f} GB, and "
                f"{folder.parent} has {free / 1e9:.1f} GB free. Move the cache with PGFSL_CACHE, "
                "free some with `pgfsl cache clear`, or lower --max-per-class or --image-size."
            )
