"""Global tokens, patch tokens and middle layers from timm's and open_clip's image models."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Tokens = tuple[Tensor, Tensor | None, Tensor | None]  # global, patches, middle layers


@dataclass(frozen=True)
class Layout:
    """Where a timm model's patches are.

    Attributes:
        kind: ``NCHW``, ``NHWC`` or ``NLC``, the shape of what ``forward_features`` gives;
            ``intermediates`` if that holds no patches, but the last feature map does; or ``none``.
        prefix: In ``NLC``, the class and register tokens that come before the patches.
    """

    kind: Literal["NCHW", "NHWC", "NLC", "intermediates", "none"]
    prefix: int = 0


def find_layout(model: Any, size: int, projection: Any = None) -> Layout:
    """The first layout that gives a trial image a square grid as wide as its global token."""
    from timm.layers import PatchEmbed

    if is_plain_transformer(model) and type(model.patch_embed) is PatchEmbed:  # spares the trial
        return Layout("NLC", model.num_prefix_tokens)
    pixels = torch.zeros(1, 3, size, size)
    features, grid = model.forward_features(pixels), 0
    dims = features.dim() if isinstance(features, Tensor) else 0
    layouts = [Layout("intermediates")]
    if dims == 4:
        last = getattr(model, "output_fmt", "") == "NHWC" or features.size(2) != features.size(3)
        layouts.insert(0, Layout("NHWC" if last else "NCHW"))
    elif dims == 3:
        with suppress(Exception):  # not every model has feature maps
            grid = _last_map(model, pixels, norm=False).size(1)
        if 0 < grid <= features.size(1):
            layouts.insert(0, Layout("NLC", features.size(1) - grid))
    for layout in layouts:
        with suppress(Exception):  # nor can every head take one patch
            pooled, patches, _ = timm_tokens(model, pixels, layout, projection)
            if patches is not None and patches.shape[2:] == pooled.shape[1:]:
                return layout
    return Layout("none")


def is_plain_transformer(model: Any) -> bool:
    """Whether a timm model keeps one sequence of tokens through all of its blocks."""
    from timm.models import Beit, Eva, VisionTransformer

    return isinstance(model, VisionTransformer | Eva | Beit)


def timm_tokens(
    model: Any, pixels: Tensor, layout: Layout, projection: Any = None, *, layers: bool = False
) -> Tokens:
    """The tokens of a timm model. An open_clip tower adds a ``projection`` to its own head."""
    middle = None
    if layers and is_plain_transformer(model):
        blocks = quarters(len(model.blocks))
        features, outputs = model.forward_intermediates(pixels, sorted({*blocks}), output_fmt="NLC")
        middle = _mean_patches(outputs, blocks)
    else:
        features = model.forward_features(pixels)
    pooled = model.forward_head(features, pre_logits=projection is None)
    if layout.kind == "none":
        return pooled if projection is None else projection(pooled), None, middle
    if layout.kind == "intermediates":
        patches = _last_map(model, pixels, norm=True)
    elif layout.kind == "NLC":
        patches = features[:, layout.prefix :]
    else:
        patches = features.flatten(1, 2) if layout.kind == "NHWC" else features.flatten(2).mT
    if patches.size(2) != pooled.size(1) and layout.kind != "intermediates":
        # The head changes the width, so it is given each patch alone.
        alone = patches.flatten(0, 1)[:, None]
        if layout.kind == "NLC":
            alone = alone.expand(-1, 1 + layout.prefix, -1)
        else:
            alone = alone[:, None] if layout.kind == "NHWC" else alone.mT[..., None]
        alone = model.forward_head(alone, pre_logits=projection is None)
        patches = alone.unflatten(0, patches.shape[:2])
    if projection is not None:
        pooled, patches = projection(pooled), projection(patches)
    return pooled, patches, middle


def clip_tokens(tower: Any, pixels: Tensor, *, layers: bool = False) -> Tokens:
    """The tokens of open_clip's own ResNet or ViT, with patches projected as the embedding is."""
    if hasattr(tower, "attnpool"):  # a ResNet: each patch goes through the pool's value path
        out, pool = tower.forward_intermediates(pixels, indices=1), tower.attnpool
        patches = out["image_intermediates"][0].flatten(2).mT
        return out["image_features"], pool.c_proj(pool.v_proj(patches)), None
    blocks = quarters(len(tower.transformer.resblocks))[0 if layers else -1 :]
    out = tower.forward_intermediates(pixels, sorted({*blocks}), output_fmt="NLC")
    outputs, patches = out["image_intermediates"], None
    if tower.attn_pool is None:  # CoCa projects only what its attention has pooled
        patches = tower.ln_post(outputs[-1])
        patches = patches if tower.proj is None else patches @ tower.proj
    return out["image_features"], patches, _mean_patches(outputs, blocks) if layers else None


def _last_map(model: Any, pixels: Tensor, *, norm: bool) -> Tensor:
    """timm's own last feature map, as ``[images, patches, channels]``."""
    (last,) = model.forward_intermediates(pixels, indices=1, norm=norm, intermediates_only=True)
    return last.flatten(2).mT


def quarters(depth: int) -> list[int]:
    """The blocks that end each quarter of a transformer."""
    return [-(-depth * quarter // 4) - 1 for quarter in (1, 2, 3, 4)]


def _mean_patches(outputs: list[Tensor], blocks: list[int]) -> Tensor:
    """``[images, 4, width]``, from the patch tokens after each distinct one of ``blocks``."""
    means = dict(zip(sorted({*blocks}), (x.float().mean(1) for x in outputs), strict=True))
    return torch.stack([means[block] for block in blocks], 1)
