"""A frozen backbone, set up to encode many images quickly."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from pgfsl.data.images import Images
from pgfsl.devices import autocast, pick_device, pick_precision, pick_workers
from pgfsl.encoders import keys
from pgfsl.encoders.backbone import Backbone, trial_pixels
from pgfsl.encoders.pictures import Block, read_pictures
from pgfsl.encoders.quantized import MEASURED, Int8Backbone
from pgfsl.errors import InputError
from pgfsl.methods.options import GLOBAL, GRID, LAYERS, PATCHES
from pgfsl.ops.onednn import is_x86
from pgfsl.ops.threads import run_on_cores
from pgfsl.ops.transfers import download

PIPELINE = 2  # part of every cache key: raise it when decoding or encoding changes any feature
DTYPES: dict[str, type] = {GLOBAL: np.float32, LAYERS: np.float32}
DTYPES |= {PATCHES: np.float16, GRID: np.float16}
GRID_SIDE = 6  # about a point below 12 on validation mosaics, in a quarter of the room
MAX_BATCH_SIZE = 32
BATCH_FLOATS = 200_000  # of a batch's tokens on a CPU, so that they stay in one core's cache
GPU_BATCH_SIZE, GPU_BATCH_PIXELS = 256, 128 * 224**2


class Encoded(NamedTuple):
    """The tokens of some consecutive images.

    Attributes:
        indices: The images that could be read.
        pooled: Their global tokens, float32 ``[images, d]``.
        patches: Their patch tokens, float16 ``[images, patches, d]``, if they were asked for.
        errors: Why each other image could not be read.
    """

    indices: list[int]
    pooled: np.ndarray
    patches: np.ndarray | None
    errors: dict[int, InputError]


class Encoder:
    """Runs one frozen backbone over many images.

    Args:
        backbone: From :func:`load_backbone`. The encoder takes it over: it is frozen and moved to
            the device, and in bf16 its matrices are rounded. In int8 a converted one replaces it.
        precision: ``"fp32"``, ``"bf16"``, or ``"int8"`` for a plain vision transformer on a CPU.
            ``"auto"`` is bf16 on devices that have it, and otherwise fp32.
        device: By default the GPU if there is one.
        prefer_int8: Whether ``"auto"`` is int8 on x86, for weights on which that was measured.

    Attributes:
        weights_key: A hash of the weights as they were given, for a run to record.

    Example:
        >>> encoder = Encoder(load_backbone("test_vit:random", 32))
        >>> encoder.token_shape
        (4, 64)
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        precision: str = "auto",
        device: str | torch.device | None = None,
        prefer_int8: bool = False,
    ) -> None:
        self.device = pick_device(device)
        self._last_key = ""
        is_converted = isinstance(backbone, Int8Backbone)
        self.weights_key = str(backbone.weights_key if is_converted else keys.weights_key(backbone))
        wanted = wants_int8(precision, self.device, prefer_int8 and self.weights_key in MEASURED)
        if wanted and not is_converted:
            backbone = Int8Backbone.of(backbone, _key(backbone, "int8", self.device)) or backbone
        if isinstance(backbone, Int8Backbone):
            self.precision = "int8"
        elif precision == "int8":
            raise InputError(
                f"int8 is for plain vision transformers on a CPU, not {backbone.name} on "
                f"{self.device}. Leave out --precision."
            )
        else:
            self.precision = pick_precision(precision, self.device)
        self.backbone = backbone.eval().requires_grad_(False).to(self.device)
        self._is_custom = bool(keys.custom_code(backbone))
        if self.precision == "bf16" and not self._is_custom:
            round_to_bf16(backbone)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape, for one image, of each kind of token that the backbone has."""
        with autocast(self.precision, self.device):
            shapes = self.backbone.shapes()
        count, channels = shapes.get(PATCHES, (0, 0))
        if count and (side := isqrt(count)) ** 2 == count:
            shapes[GRID] = min(side, GRID_SIDE) ** 2, channels
        return shapes

    @property
    def token_shape(self) -> tuple[int, int]:
        """``(patches, d)``. A backbone without patch tokens has 0 patches."""
        return self.shapes.get(PATCHES, [0])[0], self.shapes[GLOBAL][0]

    @property
    def batch_size(self) -> int:
        """Images per forward pass. On a CPU each core takes a batch of its own."""
        if self.device.type != "cpu":
            fitting = GPU_BATCH_PIXELS // self.backbone.preprocess.size**2
            return int(np.clip(fitting, 1, GPU_BATCH_SIZE))
        patches, channels = self.token_shape
        return int(np.clip(BATCH_FLOATS // ((patches + 1) * channels), 2, MAX_BATCH_SIZE))

    @property
    def key(self) -> str:
        """A digest of everything but the image that a feature depends on, as it is now.

        A user's own code can do anything, so it is known by its instructions and by what it gives
        for fixed trial images.
        """
        if isinstance(self.backbone, Int8Backbone):
            return self.backbone.key
        key = _key(self.backbone, self.precision, self.device)
        if key != self._last_key:  # what was derived from the former weights is out of date
            self._last_key = key
            vars(self).pop("shapes", None)
        return key

    def encode(
        self, images: Images, indices: Sequence[int] | None = None, *, patches: bool = False
    ) -> Iterator[Encoded]:
        """Encodes images in order, without the cache. Unreadable ones stop none of the rest.

        Args:
            images: From :func:`pgfsl.data.as_images`, or an ``ImageSet``'s ``images``.
            indices: The positions to encode; by default all.
            patches: Whether to keep the patch tokens.

        Yields:
            The tokens of up to a few hundred images at a time.
        """
        _ = self.key  # notices changed weights
        kinds = [GLOBAL, PATCHES] if patches else [GLOBAL]
        for block in read_for([self], images, indices):
            tokens = self.embed(block.pictures[0], kinds)
            yield Encoded(block.indices, tokens[GLOBAL], tokens.get(PATCHES), block.errors)

    def embed(
        self, pictures: Sequence[np.ndarray], kinds: Collection[str]
    ) -> dict[str, np.ndarray]:
        """The tokens of preprocessed pictures.

        Args:
            pictures: What ``backbone.preprocess`` gave for each image.
            kinds: Some of ``"global"``, ``"patches"``, ``"grid"`` and ``"layers"``.

        Returns:
            For each kind, an array with a row per picture.
        """
        if PATCHES in kinds:
            self.require_patches()
        if not pictures:
            return {kind: np.empty((0, *self.shapes[kind]), DTYPES[kind]) for kind in kinds}
        size, backbone = self.batch_size, self.backbone
        wanted = {"layers": LAYERS in kinds, "patches": PATCHES in kinds or GRID in kinds}

        def embed_batch(start: int) -> dict[str, torch.Tensor]:
            batch = list(pictures[start : start + size])
            count = len(batch)
            # Kernels go by shape. Their rounding shows in bf16, and in a GPU's TF32 convolutions.
            if self.precision == "bf16" or self.device.type != "cpu":
                batch += batch[:1] * (size - count)
            pixels = backbone.preprocess.normalize(batch, self.device)
            with autocast(self.precision, self.device):
                tokens = backbone.tokens(pixels, **wanted)
            if GRID in kinds:
                tokens[GRID] = as_grid(tokens[PATCHES])
            stored = {kind: _as_stored(tokens[kind][:count], kind) for kind in kinds}
            return stored | {"finite": tokens[GLOBAL].isfinite().all()[None]}

        # A user's module may keep state during a forward pass, so it gets one batch at a time.
        starts = range(0, len(pictures), size)
        parallel = self.device.type == "cpu" and not self._is_custom
        batches = run_on_cores(embed_batch, starts, parallel=parallel)
        joined = download({key: torch.cat([part[key] for part in batches]) for key in batches[0]})
        if not joined["finite"].all():
            raise InputError(
                f"{self.backbone.name} gives non-finite features; its weights are broken."
            )
        return {kind: joined[kind].numpy() for kind in kinds}

    def require_patches(self) -> None:
        """Raises an ``InputError`` if the backbone gives only one vector per image."""
        if PATCHES not in self.shapes:
            raise InputError(
                f"This needs patch tokens, and {self.backbone.name} gives no grid of them. Choose "
                "another backbone, or a method that reads only global tokens."
            )


# The feature sets to compute with each encoder: {encoder: {set's name: kind of token}}.
Plan = Mapping[Encoder, Mapping[str, str]]


def read_for(
    encoders: Sequence[Encoder],
    images: Images,
    indices: Sequence[int] | None = None,
    *,
    digests: bool = False,
) -> Iterator[Block]:
    """Reads images for encoders on one device: ahead of it, if it is an accelerator."""
    preprocesses = [encoder.backbone.preprocess for encoder in encoders]
    size, workers = max(e.batch_size for e in encoders), pick_workers(encoders[0].device)
    return read_pictures(images, indices, preprocesses, size, digests=digests, workers=workers)


def encode_sets(plan: Plan, images: Images) -> tuple[dict[str, np.ndarray], dict[int, InputError]]:
    """Each set's rows, one per readable image, and why each other image is unreadable."""
    parts = defaultdict(list)
    errors: dict[int, InputError] = {}
    for block in read_for(list(plan), images):
        errors |= block.errors
        for (encoder, kinds), pictures in zip(plan.items(), block.pictures, strict=True):
            tokens = encoder.embed(pictures, set(kinds.values()))
            for name, kind in kinds.items():
                parts[name].append(tokens[kind])
    return {name: np.concatenate(rows) for name, rows in parts.items()}, errors


def wants_int8(precision: str, device: torch.device, by_default: bool) -> bool:
    """Whether to run in int8, where ``by_default`` says if ``auto`` may choose it."""
    chosen = precision == "int8" or (precision == "auto" and by_default and is_x86())
    return chosen and device.type == "cpu"


def _key(backbone: Backbone, precision: str, device: torch.device) -> str:
    tensors = backbone.state_dict()
    if code := keys.custom_code(backbone):
        trial = trial_pixels(backbone.preprocess.size).to(device)
        with backbone.trying(), autocast(precision, device):
            tensors |= {f"trial {k}": v for k, v in backbone.tokens(trial).items()}
    layers = None if code else keys.structure(backbone)
    return keys.digest([PIPELINE, layers, code, asdict(backbone.preprocess), precision], tensors)


def round_to_bf16(backbone: Backbone) -> None:
    """Rounds the matrices once, where autocast would do it for every batch."""
    for module in backbone.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.bfloat16()
        elif (weight := getattr(module, "in_proj_weight", None)) is not None:
            weight.data = weight.bfloat16()


def as_grid(patches: torch.Tensor) -> torch.Tensor:
    """Averages a square of patches ``[images, patches, d]`` down to ``GRID_SIDE`` a side."""
    side = isqrt(patches.size(1))
    maps = patches.float().mT.unflatten(2, (side, side))
    return adaptive_avg_pool2d(maps, min(side, GRID_SIDE)).flatten(2).mT


def _as_stored(tokens: torch.Tensor, kind: str) -> torch.Tensor:
    if DTYPES[kind] is np.float16:
        limit = torch.finfo(torch.float16).max
        return tokens.float().clamp(-limit, limit).half()
    return tokens.to(torch.float32, copy=True)  # a view would keep all of the batch's tokens alive
