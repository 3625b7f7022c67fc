"""Image backbones: pixels in, a global token and patch tokens out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pgfsl.encoders import convnets
from pgfsl.encoders.building import seeded
from pgfsl.encoders.clip_models import Clip, build_image_tower, find_clip
from pgfsl.encoders.copying import float_copy
from pgfsl.encoders.feature_maps import Tokens, clip_tokens, find_layout, timm_tokens
from pgfsl.encoders.names import parse_name
from pgfsl.encoders.preprocess import IMAGENET, Preprocess
from pgfsl.encoders.seen import Seen
from pgfsl.encoders.timm_models import build_timm
from pgfsl.encoders.weight_files import mismatches, read_weights
from pgfsl.errors import InputError
from pgfsl.methods.options import GLOBAL, LAYERS, PATCHES


class Backbone(torch.nn.Module):
    """A model with its preprocessing, and a record of what pgfsl has trained it on.

    ``forward`` takes pixels ``[images, 3, size, size]``. It returns the global tokens ``[images,
    d]`` and the patch tokens ``[images, patches, d]``, row by row, or None if there are none.

    Args:
        name: What reports call it.
        architecture: With ``options``, this rebuilds the model without its weights.
        model: The network.
        preprocess: From a picture to the model's input.
        options: JSON arguments for the architecture.

    Attributes:
        seen: The classes and images that pgfsl has trained these weights on.
        text_tower: The name of the text encoder that belongs to these weights, if there is one.
    """

    def __init__(
        self,
        name: str,
        architecture: str,
        model: Any,
        preprocess: Preprocess,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.name, self.architecture, self.options = name, architecture, options
        self.model, self.preprocess, self.seen = model, preprocess, Seen()
        self.text_tower: str | None = None
        self.eval()

    def tokens(
        self, pixels: Tensor, *, layers: bool = False, patches: bool = True
    ) -> dict[str, Tensor]:
        """Each kind of token that the model has.

        Args:
            pixels: ``[images, 3, size, size]``.
            layers: Whether to give the middle layers too, if the model is a plain transformer.
            patches: If False, the patch tokens may be left out.

        Returns:
            ``"global"`` ``[images, d]``; ``"patches"`` ``[images, patches, d]``; and ``"layers"``
            ``[images, 4, width]``, the mean patch after each quarter of the blocks, not normed.
        """
        own_forward = type(self).__module__ != __name__  # a user's subclass
        tokens = self._with_layers(pixels) if layers and not own_forward else self(pixels)
        pairs = zip((GLOBAL, PATCHES, LAYERS), tokens, strict=False)
        return {kind: x for kind, x in pairs if x is not None}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each kind of token for one image, from a trial image."""
        size = self.preprocess.size
        like = next(self.parameters(), torch.empty(0))
        with self.trying():
            tokens = self.tokens(torch.zeros(1, 3, size, size).to(like.device), layers=True)
        return {kind: tuple(x.shape[1:]) for kind, x in tokens.items()}

    def token_shape(self) -> tuple[int, int]:
        """Returns ``(patches, d)``. A model without patch tokens has 0 patches."""
        shapes = self.shapes()
        return shapes.get(PATCHES, [0])[0], shapes[GLOBAL][0]

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Returns a context for trial images, in which a failure is one clear message."""
        try:
            with torch.no_grad():
                yield
        except InputError:
            raise
        except Exception as error:  # each model has its own way to refuse a size
            reason = str(error).partition("\n")[0] or type(error).__name__
            size = self.preprocess.size
            raise InputError(f"{self.name} does not work at {size} px: {reason}") from error

    def _with_layers(self, pixels: Tensor) -> Tokens:
        """What ``forward`` gives, and the middle layers if the model has them."""
        pooled, patches = self(pixels)
        return pooled, patches, None


def trial_pixels(size: int) -> Tensor:
    """Two fixed, unlike images ``[2, 3, size, size]``: noise, and a ramp."""
    noise = torch.randn(3, size, size, generator=torch.Generator().manual_seed(0))
    return torch.stack([noise, torch.linspace(-2, 2, noise.numel()).view_as(noise)])


class TimmBackbone(Backbone):
    """Any timm model. The global token is the one that the model itself pools."""

    def __init__(
        self, name: str, image_size: int | None = None, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(name, *build_timm(parse_name(name), image_size, seed, options))
        with self.trying():
            self._layout = find_layout(self.model, self.preprocess.size)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        return timm_tokens(self.model, pixels, self._layout)[:2]

    def _with_layers(self, pixels: Tensor) -> Tokens:
        return timm_tokens(self.model, pixels, self._layout, layers=True)


class ClipBackbone(Backbone):
    """The image tower of an open_clip model, with patches projected as its embedding is."""

    def __init__(
        self,
        name: str,
        image_size: int | None = None,
        seed: int = 0,
        model_cfg: dict[str, Any] | None = None,
    ) -> None:
        parsed = parse_name(name)
        clip = Clip(parsed, model_cfg, {}) if model_cfg else find_clip(parsed)
        super().__init__(str(clip), *build_image_tower(clip, image_size, seed))
        self.options = {"model_cfg": model_cfg} if model_cfg else self.options
        self.text_tower = self.name
        if hasattr(self.model, "trunk"):  # a timm model
            with self.trying():
                self._layout = find_layout(self.model.trunk, self.preprocess.size, self.model.head)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._with_layers(pixels, layers=False)[:2]

    def _with_layers(self, pixels: Tensor, layers: bool = True) -> Tokens:
        tower = self.model
        if hasattr(tower, "trunk"):
            return timm_tokens(tower.trunk, pixels, self._layout, tower.head, layers=layers)
        return clip_tokens(tower, pixels, layers=layers)


class ConvBackbone(Backbone):
    """``conv4`` or ``resnet12``. The global token is the mean of the last feature map."""

    def __init__(self, name: str, image_size: int | None = None, seed: int = 0) -> None:
        architecture, _, file = parse_name(name)
        with seeded(seed):
            model = getattr(convnets, architecture)()
        if file:
            if faults := mismatches(weights := read_weights(file), model.state_dict()):
                raise InputError(f"{file} does not fit {architecture}: {faults}.")
            model.load_state_dict(weights)
        preprocess = Preprocess(image_size or convnets.IMAGE_SIZE, **IMAGENET)
        super().__init__(name, architecture, model, preprocess, {})

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.model(pixels).flatten(2).mT
        return patches.mean(1), patches


class ModuleBackbone(Backbone):
    """A module from pixels to ``[n, d]``, ``[n, tokens, d]`` or ``[n, d, h, w]``.

    The global token of a module that gives several tokens is their mean. A module may also return
    the pair of its global and patch tokens.
    """

    def __init__(self, module: torch.nn.Module, image_size: int | None = None) -> None:
        config = getattr(module, "pretrained_cfg", None) or getattr(module, "preprocess_cfg", {})
        own_size = torch.tensor(config.get("input_size") or config.get("size") or 224).view(-1)[-1]
        known = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
        settings = IMAGENET | {key: config[key] for key in known if config.get(key)}
        preprocess = Preprocess(image_size or int(own_size), **settings)
        name = type(module).__name__
        super().__init__(name, name, float_copy(module), preprocess, {})
        if any(map(torch.nn.parameter.is_lazy, self.parameters())):
            with self.trying(), seeded(0):  # the first input gives such layers their weights
                self(trial_pixels(preprocess.size))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        out = self.model(pixels)
        parts = out if isinstance(out, tuple | list) else [out]
        dims = [
            x.dim() if isinstance(x, Tensor) and x.shape[:1] == pixels.shape[:1] else 0
            for x in parts
        ]
        if dims == [2]:
            return parts[0], None
        if dims in ([3], [4], [2, 3], [2, 4]):
            patches = parts[-1] if dims[-1] == 3 else parts[-1].flatten(2).mT
            pooled = parts[0] if len(parts) == 2 else patches.mean(1)
            if pooled.size(1) == patches.size(2):
                return pooled, patches
        got = " and ".join(
            str(list(x.shape)) if isinstance(x, Tensor) else f"a {type(x).__name__}" for x in parts
        )
        raise InputError(
            f"A backbone must give [n, d], [n, tokens, d] or [n, d, h, w] for n images. For "
            f"{len(pixels)}, {self.name} gives {got}."
        )
