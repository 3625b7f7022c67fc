"""Mosaics: each image among three of other classes, as a stand-in for clutter."""

from dataclasses import replace

import numpy as np
from PIL import Image
from xxhash import xxh3_128_digest

from pgfsl.data.images import Images, concatenate
from pgfsl.data.leaks import without_copies
from pgfsl.data.sets import Dataset, ImageSet
from pgfsl.data.synthetic import PER_CLASS, SyntheticImages
from pgfsl.errors import InputError

TILE = 224  # pixels
FILLERS = 3  # per mosaic, each of another class
MIN_CLASSES = 9  # of a split that gives up a third of them as fillers
RECIPE = f"2 x 2 mosaic of {TILE} px tiles, bicubic".encode()  # in digests, so name any change here


class MosaicImages(Images):
    """Pictures of 2 x 2 tiles, put together when they are read.

    Args:
        sources: The tiles' pictures.
        tiles: Positions in ``sources``, row by row, ``[mosaics, 4]``.
        places: Which tile shows the labelled image, from 0 to 3, ``[mosaics]``.
    """

    def __init__(self, sources: Images, tiles: np.ndarray, places: np.ndarray) -> None:
        self.sources, self.tiles, self.places = sources, tiles, places

    def __len__(self) -> int:
        return len(self.tiles)

    def load(self, i: int, min_size: int | None = None) -> Image.Image:
        return self.load_with_digest(i)[0]

    def digest(self, i: int) -> bytes:
        return xxh3_128_digest(RECIPE + b"".join(map(self.sources.digest, self.tiles[i])))

    def load_with_digest(self, i: int, min_size: int | None = None) -> tuple[Image.Image, bytes]:
        mosaic, digests = Image.new("RGB", (2 * TILE, 2 * TILE)), RECIPE
        for place, source in enumerate(self.tiles[i]):
            picture, digest = self.sources.load_with_digest(source, TILE)
            tile = picture.resize((TILE, TILE), Image.Resampling.BICUBIC)
            mosaic.paste(tile, (place % 2 * TILE, place // 2 * TILE))
            digests += digest
        return mosaic, xxh3_128_digest(digests)

    def name(self, i: int) -> str:
        return f"mosaic of {self.sources.name(self.tiles[i, self.places[i]])}"


def as_mosaics(dataset: Dataset) -> Dataset:
    """Puts each image in a 2 x 2 picture with three fillers, in random places.

    Each split gives up a third of its classes as fillers. So a photo stays in its split, and no
    filler is of a class that an episode asks about. Two mosaics of one class never share a photo.
    A split of fewer than nine classes keeps them all, and is filled with drawn shapes.

    Args:
        dataset: Pictures, divided into splits.

    Returns:
        A dataset named ``<name>-mosaics``. The same pictures always give the same mosaics.

    Example:
        >>> as_mosaics(load_dataset("synthetic", max_per_class=2)).test
        ImageSet(28 images, 14 classes)
    """
    train, val, test = dataset.splits.values()
    if not all(data.images.has_pixels for data in (train, val, test) if len(data)):
        raise InputError("--mosaics needs pictures, but the data is features or graphs.")
    notes = ["Composites: each picture is a 2 x 2 mosaic of one image and three of other classes."]
    splits: dict[str, ImageSet] = {}
    for seed, (split, data) in enumerate({"test": test, "val": val, "train": train}.items()):
        if len(data):
            distinct = without_copies(data, *(test, val)[:seed])
            if len(distinct.classes) < MIN_CLASSES:
                notes.append(f"The {split} split has no classes to spare, so drawn shapes fill it.")
            if copies := len(data) - len(distinct):
                notes.append(f"{copies} copies of other images were left out of the {split} split.")
            data, unfilled = mosaics_of(distinct, seed)
            if unfilled:
                notes.append(f"{unfilled} {split} images were left out for lack of fillers.")
        splits[split] = data
    train, val, test = (splits[split] for split in dataset.splits)
    name = f"{dataset.name}-mosaics"
    return Dataset(name, dataset.layout, train, val, test, (*dataset.notes, *notes))


def mosaics_of(data: ImageSet, seed: int) -> tuple[ImageSet, int]:
    """Returns one split's mosaics, and how many images got none."""
    rng = np.random.RandomState(seed)  # its stream is frozen, so any NumPy gives the same mosaics
    if len(data.classes) < MIN_CLASSES:
        fillers: Images = SyntheticImages(seed + 1)  # seed 0 is the built-in set
        filler_labels = np.arange(len(fillers)) // PER_CLASS
    else:
        spared = np.isin(data.labels, rng.permutation(len(data.classes))[: len(data.classes) // 3])
        fillers, filler_labels = data.images.take(np.flatnonzero(spared)), data.labels[spared]
        data = data.subset(~spared)

    rows, tiles = [], []
    for label in range(len(data.classes)):
        members = np.flatnonzero(data.labels == label)
        dealt = _deal(filler_labels, len(members), rng)
        rows.append(members[: len(dealt)])
        tiles.append(np.c_[rows[-1], len(data) + dealt])
    order = rng.rand(sum(map(len, rows)), 1 + FILLERS).argsort(1)
    images = MosaicImages(
        concatenate([data.images, fillers]),
        np.take_along_axis(np.concatenate(tiles), order, 1),
        order.argmin(1),
    )
    kept = data.subset(np.concatenate(rows))
    mosaics = replace(kept, images=images)
    vars(mosaics)["identities"] = kept.identities
    return mosaics, len(data) - len(kept)


def _deal(labels: np.ndarray, count: int, rng: np.random.RandomState) -> np.ndarray:
    """Draws up to ``count`` triples of images of three classes, with no image twice."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    _, starts, left = np.unique(labels[by_class], return_index=True, return_counts=True)
    triples: list[np.ndarray] = []
    while len(triples) < count and np.count_nonzero(left) >= FILLERS:
        # A class with at least as many images left as there are triples to come is as good as any.
        enough = np.minimum(left, count - len(triples))
        chosen = np.argsort(-enough - rng.rand(len(left)))[:FILLERS]
        left[chosen] -= 1
        triples.append(by_class[starts[chosen] + left[chosen]])
    return np.array(triples, dtype=np.int64).reshape(-1, FILLERS)
