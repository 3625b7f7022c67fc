"""The one way from images and class names to the feature sets that a method reads."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pgfsl.data.images import Images, as_images
from pgfsl.data.sets import ImageSet
from pgfsl.devices import pick_device, pick_precision
from pgfsl.encoders import keys
from pgfsl.encoders.backbone import Backbone
from pgfsl.encoders.cache import FeatureCache
from pgfsl.encoders.concepts import Projected, concept_filter
from pgfsl.encoders.encoder import Encoder, Plan, encode_sets, round_to_bf16
from pgfsl.encoders.loading import Source, load_backbone
from pgfsl.encoders.names import is_published
from pgfsl.encoders.opening import load_encoder
from pgfsl.encoders.pictures import chunks
from pgfsl.encoders.preprocess import VERSION_1
from pgfsl.encoders.seen import Seen
from pgfsl.encoders.text import encode_names
from pgfsl.errors import InputError
from pgfsl.methods.options import CONCEPTS, GLOBAL, GRID, LAYERS, OWN_TEXT, PATCHES, Needs

if TYPE_CHECKING:
    from pgfsl.data.loader import Features, Rows


class Extracted(NamedTuple):
    """The features of some images.

    Attributes:
        images: The images, readable or not.
        sets: By name, a tensor with a row per readable image. Empty if none was readable.
        errors: By position in ``images``, why each other image could not be read.
    """

    images: Images
    sets: dict[str, Tensor]
    errors: dict[int, InputError]


class Extractor:
    """Gives a method the feature sets that it needs. Models are loaded on first use.

    The sets are ``"global"`` ``[images, d]``, and as ``needs`` asks: ``"patches"`` ``[images,
    patches, d]`` in float16, ``"layers"`` ``[images, 4, width]``, ``"<name>"`` and
    ``"<name>_layers"`` for each further backbone, and ``"concepts"``.

    Args:
        needs: From the method's options, ``options.needs()``.
        backbone: Anything that :func:`load_backbone` takes. A module is copied, and left as it is.
        image_size: The input size in pixels, if not the backbone's own.
        precision: As for :class:`Encoder`, with ``needs.int8`` as ``prefer_int8``.
        device: By default the GPU if there is one.
        seed: Draws the main backbone's weights, if they are random.
        preprocess: Overrides the main backbone's preprocessing, as in :func:`load_backbone`.
        module: The module again, if ``backbone`` is a file that was saved from one.
        concepts: A stored concept filter ``[d, d]``, to use in place of working it out.
        backbones: ``(backbone, image size)`` by name, in place of ``needs.backbones``.
        sets: The names of the only sets to give.
        keep_loaded: Whether to share loaded models with other extractors, as the folds of a
            cross-validation do.

    Example:
        >>> extractor = Extractor(Needs(patches=True), "test_vit:random", 32)
        >>> extractor.encode([np.zeros((40, 60, 3), np.uint8)]).sets["patches"].shape
        torch.Size([1, 4, 64])
    """

    def __init__(
        self,
        needs: Needs,
        backbone: Source,
        image_size: int | None = None,
        *,
        precision: str = "auto",
        device: str | torch.device | None = None,
        seed: int = 0,
        preprocess: str | None = None,
        module: torch.nn.Module | None = None,
        concepts: Tensor | None = None,
        backbones: Mapping[str, tuple[Source, int | None]] | None = None,
        sets: Collection[str] | None = None,
        keep_loaded: bool = False,
    ) -> None:
        self.needs, self.device = needs, pick_device(device)
        self.precision = pick_precision(precision, self.device)  # of whatever torch computes
        self._encoding: dict[str, Any] = {"precision": precision, "device": self.device}
        self._encoding["prefer_int8"] = needs.int8 and preprocess != VERSION_1  # which had none
        self._concepts, self._sets, self._keep_loaded = concepts, sets, keep_loaded
        self._others = needs.backbones if backbones is None else backbones
        self._other_settings: dict[str, Any] = (
            {"preprocess": preprocess} if preprocess == VERSION_1 else {}
        )
        self._settings: dict[str, Any] = {"seed": seed, "preprocess": preprocess}
        self._settings["prefer_clip"] = needs.text == OWN_TEXT
        if isinstance(backbone, torch.nn.Module) or module is not None:  # the user may change it
            backbone = load_backbone(backbone, image_size, module=module, **self._settings)
        self._backbone, self._image_size = backbone, image_size
        self._cache: FeatureCache | None = None

    @cached_property
    def encoder(self) -> Encoder:
        """The main backbone's encoder, whose tokens are the graph's nodes."""
        return self._load(self._backbone, self._image_size, self._settings)

    @property
    def encoders(self) -> dict[str, Encoder]:
        """Every encoder by the name of its set, with ``"global"`` first."""
        return {GLOBAL: self.encoder, **self._other_encoders}

    @cached_property
    def concept_filter(self) -> Tensor | None:
        """The matrix ``[d, d]`` that gives the ``"concepts"`` set, if the method needs one."""
        if self._concepts is not None or not self.needs.concepts:
            return self._concepts
        return concept_filter(self.needs.backbones[self.needs.concepts][0])

    def channels(self, data: ImageSet | None = None) -> int:
        """Returns the width of the global tokens.

        Args:
            data: If it comes as features, their width is given and no model is loaded.
        """
        if data is not None and data.features is not None:
            return data.features.shape[-1]
        return self.encoder.token_shape[1]

    def seen(self, data: ImageSet | None = None) -> Seen:
        """Returns the classes and images that pgfsl has trained the backbones on.

        Args:
            data: If it comes as features, no backbone counts.
        """
        seen = Seen()
        for encoder in self.encoders.values() if data is None or data.features is None else ():
            seen |= encoder.backbone.seen
        return seen

    def weights_keys(self) -> dict[str, str]:
        """Returns a hash of each backbone's weights that no precision or version changes."""
        return {name: encoder.weights_key for name, encoder in self.encoders.items()}

    def version_1_key(self) -> set[str]:
        """Returns what a version 1 run recorded as ``weights``, in either precision."""
        settings: dict[str, Any] = {"crop": self.needs.crop, "preprocess": VERSION_1}
        backbone = load_backbone(self._backbone, self._image_size, **settings)
        exact = keys.version_1_key(backbone, "fp32")
        round_to_bf16(backbone)
        return {exact, keys.version_1_key(backbone, "bf16")}

    def text(self, names: Sequence[str]) -> np.ndarray:
        """Returns a unit vector per name, ``[names, width]``, from the model in ``needs.text``.

        Args:
            names: Readable class names.
        """
        extractor = self.needs.text
        if extractor == OWN_TEXT and not (extractor := self.encoder.backbone.text_tower):
            raise InputError(
                f"This method compares images with class names, and {self.encoder.backbone.name} "
                "has no text tower. Give an open_clip --backbone, such as ViT-B-32."
            )
        return encode_names(names, str(extractor), self.needs.prompts)

    def check_disk(self, wanted: Sequence[tuple[ImageSet, np.ndarray]]) -> None:
        """Refuses images whose features do not fit the cache's disk together.

        Args:
            wanted: Each set of images, with the positions in it that will be encoded.
        """
        if digests := [data.digests[only] for data, only in wanted if data.features is None]:
            self._open_cache().check_disk(np.concatenate(digests).tolist())

    def cached(
        self,
        data: ImageSet,
        only: np.ndarray | None = None,
        label: str | None = "images",
        *,
        root: Path | None = None,
        processes: Any = None,
    ) -> dict[str, "Rows"]:
        """Encodes the labelled images that the cache lacks. All must be readable.

        Args:
            data: Images, or features that are then passed on as they are.
            only: Positions in ``data``. Just these are encoded, and only they can be read.
            label: What the progress bar calls the images; None for no bar.
            root: A folder to use in the cache's place.
            processes: The ``Processes`` of a run, to share the encoding among.

        Returns:
            By name, each set's memory-mapped rows, one per image of ``data``.
        """
        if data.features is not None:
            if self._others:
                raise InputError("This method needs pictures, but the data is features.")
            if data.features.ndim == 2:
                return {GLOBAL: data.features}
            patches = {PATCHES: data.features} if self.needs.patches else {}
            return {GLOBAL: data.features.mean(1), **patches}
        cache = self._open_cache() if root is None else FeatureCache(self.plan(), Path(root))
        only = np.arange(len(data)) if only is None else only
        if processes is not None and processes.count > 1:
            cache.read_all(data, processes.share(only), label)
            processes.wait()
        return self._finish(cache.read_all(data, only, label))

    def features(
        self,
        data: ImageSet,
        only: np.ndarray | None = None,
        text: np.ndarray | None = None,
        label: str | None = "images",
        **where: Any,
    ) -> "Features":
        """Returns what :meth:`cached` gives as the ``Features`` that episodes are built from.

        Args:
            data: As in :meth:`cached`.
            only: As in :meth:`cached`.
            text: The class names' embeddings, ``[classes, width]``.
            label: As in :meth:`cached`.
            **where: ``root`` and ``processes``, as in :meth:`cached`.
        """
        from pgfsl.data.loader import Features  # imports PyG, which nothing else here does

        sets = self.cached(data, only, label, **where)
        return Features(sets.pop(GLOBAL), sets.pop(PATCHES, None), text, sets)

    def examples(self, data: ImageSet) -> dict[str, Tensor]:
        """Returns what :meth:`cached` gives, read into memory.

        Args:
            data: Labelled images, all of which must be readable.
        """
        return _in_memory(self.cached(data, label="examples"))

    def mapped(
        self, images: Any, label: str | None = None
    ) -> tuple[dict[str, "Rows"], dict[int, InputError]]:
        """Encodes the unlabelled images that the cache lacks, going on past unreadable ones.

        Args:
            images: Paths, PIL images or arrays. Only those not in the cache are decoded.
            label: What the progress bars call the images; None for no bars.

        Returns:
            Each set's memory-mapped rows, one per readable image; and by position, why each other
            image could not be read.
        """
        sets, errors = self._open_cache().read(as_images(images), label)
        return self._finish(sets), errors

    def encode(self, images: Any, cache: bool = False) -> Extracted:
        """Returns the features of images in memory, going on past unreadable ones.

        Args:
            images: Paths, PIL images or arrays.
            cache: Whether to read and fill the feature cache, which takes room on disk.
        """
        images = as_images(images)
        sets, errors = (
            self._open_cache().read(images, None) if cache else encode_sets(self.plan(), images)
        )
        readable = len(errors) < len(images)
        return Extracted(images, _in_memory(self._finish(sets)) if readable else {}, errors)

    def stream(
        self, images: Any, chunk_size: int = 256, cache: bool = False
    ) -> Iterator[Extracted]:
        """Encodes any number of images in bounded memory.

        Args:
            images: Paths, PIL images or arrays. An iterator is read only as far as the chunk.
            chunk_size: Images per chunk.
            cache: As in :meth:`encode`.

        Yields:
            What :meth:`encode` gives for each chunk.
        """
        for chunk in chunks(images, chunk_size):
            yield self.encode(chunk, cache)

    def trainable(self) -> Backbone:
        """Returns a float32 copy of the main backbone to fine-tune, on the device, in eval mode.

        Layers that the user has frozen stay so, unless all are.
        """
        crop = self.needs.crop
        backbone = load_backbone(self._backbone, self._image_size, crop=crop, **self._settings)
        if next(backbone.parameters(), None) is None:
            raise InputError(f"{backbone.name} has no weights to fine-tune.")
        if not any(parameter.requires_grad for parameter in backbone.parameters()):
            backbone.requires_grad_(True)
        return backbone.to(self.device)

    def with_backbone(self, backbone: Backbone) -> Self:
        """Returns an extractor with another main backbone, sharing the further ones.

        Args:
            backbone: Such as a fine-tuned one. Its present weights are copied.
        """
        _ = self._other_encoders, self.concept_filter  # so that they are shared
        other = copy(self)
        vars(other).pop("encoder", None)
        other._backbone, other._image_size, other._cache = load_backbone(backbone), None, None
        return other

    def with_needs(self, needs: Needs) -> Self:
        """Returns an extractor for another method on the same backbone, sharing what it can.

        Args:
            needs: Those of the other method.
        """
        other, stale = copy(self), []
        other.needs, other._sets, other._cache = needs, None, None
        if needs.crop != self.needs.crop:
            stale += ["encoder", "_other_encoders"]
        if (needs.backbones, needs.concepts) != (self.needs.backbones, self.needs.concepts):
            stale += ["_other_encoders", "concept_filter"]
            other._others, other._concepts = needs.backbones, None
        for name in stale:
            vars(other).pop(name, None)
        return other

    @cached_property
    def _other_encoders(self) -> dict[str, Encoder]:
        encoders = {}
        for name, (source, size) in self._others.items():
            with_text = name == self.needs.concepts or source == self.needs.text
            encoders[name] = self._load(
                source, size, self._other_settings | {"prefer_clip": with_text}
            )
        return encoders

    def _load(self, source: Source, size: int | None, settings: dict[str, Any]) -> Encoder:
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        constant = isinstance(source, bytes) or (isinstance(source, str) and is_published(source))
        load = _shared_encoder if self._keep_loaded and constant else load_encoder
        return load(source, size, **self._encoding, crop=self.needs.crop, **settings)

    def plan(self) -> Plan:
        """Returns the kind of token that each set holds, by encoder."""
        plan: dict[Encoder, dict[str, str]] = defaultdict(dict)
        for name, encoder in self.encoders.items():
            kinds = {name: GLOBAL}
            if name == GLOBAL and self.needs.patches:
                kinds[PATCHES] = PATCHES
            elif name == GLOBAL and self.needs.grid and GRID in encoder.shapes:
                kinds[PATCHES] = GRID
            if self.needs.layers and LAYERS in encoder.shapes:
                kinds[LAYERS if name == GLOBAL else f"{name}_{LAYERS}"] = LAYERS
            for key, kind in kinds.items():
                if self._wants(key) or (key == self.needs.concepts and self._wants(CONCEPTS)):
                    plan[encoder][key] = kind
        return plan

    def _wants(self, name: str) -> bool:
        return self._sets is None or name in self._sets

    def _open_cache(self) -> FeatureCache:
        self._cache = self._cache or FeatureCache(self.plan())
        return self._cache

    def _finish(self, sets: Mapping[str, "Rows"]) -> dict[str, "Rows"]:
        """Adds the concepts, and drops a set that only they needed."""
        wanted = {name: rows for name, rows in sets.items() if self._wants(name)}
        if self._wants(CONCEPTS) and self.concept_filter is not None:
            wanted[CONCEPTS] = Projected(sets[str(self.needs.concepts)], self.concept_filter)
        return wanted


def _in_memory(sets: Mapping[str, "Rows"]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x[np.arange(x.shape[0])]) for name, x in sets.items()}


_shared_encoder = lru_cache(maxsize=2)(load_encoder)  # a backbone and a CLIP model
