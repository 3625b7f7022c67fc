"""From a picture to a backbone's input."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pgfsl.errors import InputError
from pgfsl.ops.transfers import upload

VERSION_1 = "version_1"  # as ``preprocess=``: load a backbone as version 1 runs and classifiers did
IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FEWTURE = {"crop_mode": "squash", "interpolation": "bilinear", "crop_pct": None}
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": IMAGENET,
    "inception": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "clip": {
        "mean": (0.48145466, 0.4578275, 0.40821073),
        "std": (0.26862954, 0.26130258, 0.27577711),
    },
    "none": {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
    "fewture": IMAGENET | _FEWTURE,
    "fewture_cifar_fs": {
        "mean": (0.5071, 0.4866, 0.4409),
        "std": (0.2009, 0.1984, 0.2023),
        **_FEWTURE,
    },
    VERSION_1: {},
}
_CHOICES = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"),
}


@dataclass(frozen=True)
class Preprocess:
    """A backbone's preprocessing, in timm's terms.

    The picture is scaled to ``size / crop_pct`` and its centre is cut out.

    Args:
        size: The side of the model's input, in pixels.
        mean: Subtracted from the red, green and blue values, which run from 0 to 1.
        std: Divides them.
        crop_pct: The fraction of each side that is kept. None is the few-shot literature's
            margin: 84 px of 92, or 224 of 256.
        crop_mode: What is scaled to that length: the short side (``center``), both sides
            (``squash``), or the long side, with the mean colour filling the rest (``border``).
        interpolation: The name of a Pillow filter.
        visible_size: The pixels per side that the model reads, if its patches do not divide
            ``size``. The picture is fitted into those, so that none of it is ignored.
    """

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    crop_pct: float | None = 1.0
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: str = "bicubic"
    visible_size: int | None = None

    @property
    def picture_size(self) -> int:
        """The side of a preprocessed picture."""
        return self.visible_size or self.size

    @property
    def scaled_size(self) -> int:
        """The length to which the picture is scaled before it is cropped."""
        fraction = self.crop_pct or (0.91 if self.size == 84 else 0.875)
        return math.floor(self.picture_size / fraction)

    @property
    def decoded_size(self) -> int:
        """Decoding at twice the needed size leaves the last step to the model's own filter."""
        return 2 * self.scaled_size

    def __call__(self, image: Image.Image) -> np.ndarray:
        """An RGB ``image`` as square ``[side, side, 3]`` bytes. Only the kept part is resized."""
        size = self.picture_size
        reference = min(image.size) if self.crop_mode == "center" else max(image.size)
        kept, box = [], []
        for side in image.size:
            whole = self.scaled_size
            if self.crop_mode != "squash":
                whole = max(1, whole * side // reference)
            kept.append(min(whole, size))
            start = round((whole - kept[-1]) / 2)
            box.append((start * side / whole, (start + kept[-1]) * side / whole))
        (left, right), (top, bottom) = box
        resample = Image.Resampling[self.interpolation.upper()]
        image = image.resize((kept[0], kept[1]), resample, (left, top, right, bottom))
        if image.size == (size, size):
            return np.asarray(image)
        red, green, blue = (round(255 * value) for value in self.mean)
        canvas = Image.new("RGB", (size, size), (red, green, blue))
        canvas.paste(image, ((size - image.width) // 2, (size - image.height) // 2))
        return np.asarray(canvas)

    def normalize(
        self, pictures: Sequence[np.ndarray], device: torch.device | str = "cpu"
    ) -> Tensor:
        """Returns the model's input, ``[images, 3, size, size]``.

        Args:
            pictures: Bytes ``[picture_size, picture_size, 3]``, as calling this object gives.
            device: Where to put the result.
        """
        pixels = upload(torch.from_numpy(np.stack(pictures)), device)
        return self.standardize(pixels.permute(0, 3, 1, 2).contiguous())

    def standardize(self, pixels: Tensor) -> Tensor:
        """Returns the model's input, as :meth:`normalize` does.

        Args:
            pixels: From 0 to 255, ``[images, 3, picture_size, picture_size]``.
        """
        mean, std = (
            255 * upload(torch.tensor([self.mean, self.std]), pixels.device)[..., None, None]
        )
        pixels = (pixels - mean).div_(std)
        unread = self.size - self.picture_size
        return torch.nn.functional.pad(pixels, (0, unread, 0, unread)) if unread else pixels

    def resized(self, size: int | None) -> Self:
        """Returns this preprocessing for another input size.

        Args:
            size: In pixels; None keeps the present one.
        """
        if size is None or size == self.size:
            return self
        return replace(self, size=size, visible_size=None)


def parse_preprocess(text: str | None) -> dict[str, Any]:
    """The fields of :class:`Preprocess` that ``--preprocess`` sets.

    Args:
        text: Presets and ``field=value`` pairs, such as ``"imagenet crop_pct=0.9"`` or
            ``"mean=0.5 std=0.2,0.2,0.3"``. A later one overrides an earlier one.
    """
    fields: dict[str, Any] = {}
    for word in re.split(r"[\s,;]+(?=[A-Za-z])", re.sub(r"\s*=\s*", "=", (text or "").strip())):
        name, equals, value = word.partition("=")
        if word in PRESETS:
            fields |= PRESETS[word]
        elif equals and name in ("mean", "std", "crop_pct", *_CHOICES):
            fields[name] = _parse_field(name, value)
        elif word:
            presets = ", ".join(preset for preset in PRESETS if preset != VERSION_1)
            raise InputError(
                f"Unknown preprocessing {word!r}. Give one of {presets}, or any of mean=, std=, "
                "crop_pct=, crop_mode= and interpolation=."
            )
    return fields


def _parse_field(name: str, value: str) -> Any:
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise InputError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}.")
        return value
    try:
        numbers = tuple(float(number) for number in value.strip("()[]").split(","))
    except ValueError:
        numbers = ()
    if name == "crop_pct":
        if len(numbers) != 1 or not 0.1 <= numbers[0] <= 1:
            raise InputError(f"crop_pct must be a number from 0.1 to 1, not {value!r}.")
        return numbers[0]
    in_range = all(0 <= number <= 1 and (number or name == "mean") for number in numbers)
    if len(numbers) not in (1, 3) or not in_range:
        raise InputError(
            f"{name} must be one or three numbers for pixels that run from 0 to 1, not {value!r}."
        )
    return numbers * (3 // len(numbers))
