"""Decodes each image once, and preprocesses it for every backbone."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from pgfsl.data.images import Images, as_images
from pgfsl.encoders.preprocess import Preprocess
from pgfsl.errors import InputError
from pgfsl.ops.threads import run_on_cores

BLOCK_IMAGES = 256  # held at once, unless they are large
BLOCK_BYTES = 1 << 27
BLOCKS_AHEAD = 2
T = TypeVar("T")


class Block(NamedTuple):
    """Some consecutive images, ready for their backbones."""

    indices: list[int]  # the images that could be read
    digests: list[bytes]  # of the bytes that were decoded, if they were asked for
    pictures: list[list[np.ndarray]]  # for each preprocessing, a picture per index
    errors: dict[int, InputError]  # the other images


def chunks(images: Any, size: int) -> Iterator[Images]:
    """Consecutive images, ``size`` at a time. An iterator is read only as far as the chunk."""
    if not isinstance(images, Iterator):
        images = as_images(images)
        for start in range(0, len(images), size):
            yield images.take(range(start, min(start + size, len(images))))
        return
    start = 0
    while items := _Tail(enumerate(islice(images, size), start)):
        yield as_images(items).take(list(items.keys()))
        start = len(items)


class _Tail(dict[int, Any]):
    """The end of a sequence whose earlier items are gone, so that "image #i" counts them too."""

    def __len__(self) -> int:
        return next(reversed(self), -1) + 1


def read_pictures(
    images: Images,
    indices: Sequence[int] | None,
    preprocesses: Sequence[Preprocess],
    batch_size: int,
    *,
    digests: bool = False,
    workers: int = 0,
) -> Iterator[Block]:
    """Reads the images at ``indices``, in blocks of whole batches.

    Without ``workers``, all cores read a block when it is asked for. With them, that many threads
    keep two blocks ahead. Pillow lets them run side by side, and they share mapped pixels.
    """
    todo = list(range(len(images)) if indices is None else map(int, indices))
    fitting = BLOCK_BYTES // sum(3 * preprocess.size**2 for preprocess in preprocesses)
    streams = 1 if workers else torch.get_num_threads()
    size = batch_size * max(-(-min(fitting, BLOCK_IMAGES) // batch_size), streams)
    parts = [todo[start : start + size] for start in range(0, len(todo), size)]

    def read(i: int) -> tuple[bytes, list[np.ndarray]] | InputError:
        try:
            return _read(images, i, preprocesses, digests)
        except InputError as error:
            return error

    done = _ahead(read, parts, workers) if workers else (run_on_cores(read, p) for p in parts)
    for part, outcomes in zip(parts, done, strict=True):
        block = Block([], [], [[] for _ in preprocesses], {})
        for i, outcome in zip(part, outcomes, strict=True):
            if isinstance(outcome, InputError):
                block.errors[i] = outcome
                continue
            block.indices.append(i)
            block.digests.append(outcome[0])
            for pictures, picture in zip(block.pictures, outcome[1], strict=True):
                pictures.append(picture)
        yield block


def _ahead(read: Callable[[int], T], parts: list[list[int]], workers: int) -> Iterator[list[T]]:
    pool = ThreadPoolExecutor(workers)
    try:
        started = deque(pool.map(read, part) for part in parts[:BLOCKS_AHEAD])
        for i in range(len(parts)):
            if i + BLOCKS_AHEAD < len(parts):
                started.append(pool.map(read, parts[i + BLOCKS_AHEAD]))
            yield list(started.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _read(
    images: Images, i: int, preprocesses: Sequence[Preprocess], with_digest: bool
) -> tuple[bytes, list[np.ndarray]]:
    """A large JPEG is decoded at a reduced size that depends on the backbone's input size.

    A feature must not depend on the other backbones. So a picture is shared with a smaller
    backbone only if that one's own decoding could not have halved it again.
    """
    decoded, seen, image = {}, set(), None
    for size in sorted({preprocess.decoded_size for preprocess in preprocesses}, reverse=True):
        if image is None or min(image.size) >= 2 * size:
            load = images.load_with_digest if with_digest else lambda *at: (images.load(*at), b"")
            image, digest = load(i, size)
            seen.add(digest)
        decoded[size] = image
    if len(seen) > 1:
        raise InputError(f"Cannot read {images.name(i)}: it changed while it was being read.")
    return seen.pop(), [preprocess(decoded[preprocess.decoded_size]) for preprocess in preprocesses]
