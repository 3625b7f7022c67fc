"""A frozen vision transformer in int8. Its own code still runs, around blocks that are replaced."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgfsl.encoders.backbone import Backbone
from pgfsl.encoders.keys import custom_code
from pgfsl.ops.int8 import MIXED, BlockWeights, Int8Block, patch_projection
from pgfsl.ops.threads import run_on_cores

# The weights on which int8 has been measured, by `keys.weights_key`. See docs/speed.md.
MEASURED = {
    "f34fc5720ab111441af1bb2d028e5d1b": "vit_small_patch14_dinov2.lvd142m",
    "2d887d54b3df3c81a806c2929cd18315": "ViT-B-32-quickgelu:openai",
}
CLASS_TOKEN, OTHER_TOKENS = slice(1), slice(1, None)
# A plain block's parameters by role, in timm and in open_clip. "{}" is "weight" or "bias".
_TIMM = "norm1.{}", "norm2.{}", "attn.qkv.{}", "attn.proj.{}", "mlp.fc1.{}", "mlp.fc2.{}"
_CLIP = "ln_1.{}", "ln_2.{}", "attn.in_proj_{}", "attn.out_proj.{}", "mlp.c_fc.{}", "mlp.c_proj.{}"
_NAMES = {"Block": (_TIMM, "ls{}.gamma"), "ResidualAttentionBlock": (_CLIP, "ls_{}.gamma")}


def has_int8(backbone: Backbone) -> bool:
    """Whether the model is timm's or open_clip's plain vision transformer, with a GELU."""
    if type(backbone.model).__name__ != "VisionTransformer" or custom_code(backbone):
        return False
    stem, blocks, _ = _parts(backbone.model)
    return type(stem) is torch.nn.Conv2d and len(blocks) > 1 and all(map(_weights, blocks))


class Quantized:
    """Stands in for a backbone that `has_int8`, and shares its other layers."""

    def __init__(self, backbone: Backbone) -> None:
        stem, blocks, pools_class_token = _parts(backbone.model)

        # DINOv2's first block tells blank patches apart by their faint positions, which rounding
        # would drown. Left in float32, it cuts the error on line drawings thirtyfold.
        weights = list(filter(None, map(_weights, blocks[1:])))
        *middle, last = run_on_cores(lambda block: Int8Block(block), weights)
        early = [patch_projection(stem), lambda x: blocks[0](torch.from_numpy(x)).numpy(), *middle]

        def updating(*parts: slice) -> Backbone:
            layers: list[Any] = [*early, partial(last, parts=parts)]
            new = map(_ImageByImage, layers)
            memo: Any = {id(x): x for x in (*backbone.parameters(), backbone.seen)}
            return deepcopy(backbone, memo | dict(zip(map(id, [stem, *blocks]), new, strict=True)))

        self._whole = updating(CLASS_TOKEN, OTHER_TOKENS)
        self._pooling = updating(CLASS_TOKEN) if pools_class_token else self._whole

    def backbone(self, *, global_only: bool) -> Backbone:
        """Returns the model. With ``global_only``, its last block may leave out the patches."""
        return self._pooling if global_only else self._whole


class _ImageByImage(torch.nn.Module):
    """A batch goes through one layer before the next, so that its weights stay in the cache."""

    def __init__(self, layer: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, attn_mask: None = None) -> Tensor:
        return torch.from_numpy(np.concatenate([self.layer(one[None]) for one in x.numpy()]))


def _parts(model: Any) -> tuple[Any, list[Any], bool]:
    """The patches' projection, the blocks, and whether the output is the class token's alone."""
    if hasattr(model, "blocks"):
        stem, blocks, pool = (
            getattr(model.patch_embed, "proj", None),
            model.blocks,
            model.global_pool,
        )
    else:
        stem, blocks, pool = model.conv1, model.transformer.resblocks, model.pool_type
    return stem, list(blocks), pool in ("token", "tok") and model.attn_pool is None


def _weights(block: Any) -> BlockWeights | None:
    """None for a block with any other layer, such as a gate, or one that lacks a bias."""
    if type(block).__name__ not in _NAMES:
        return None
    (names, scale_name), left = _NAMES[type(block).__name__], dict(block.named_parameters())
    pairs: Any = [tuple(left.pop(n.format(k), None) for k in ("weight", "bias")) for n in names]
    scales: Any = tuple(left.pop(scale_name.format(i), torch.ones(())) for i in (1, 2))
    if left or any(x is None for pair in pairs for x in pair):
        return None
    norms: Any = tuple(block.get_submodule(name.removesuffix(".{}")) for name in names[:2])
    layer = block.mlp.act if names is _TIMM else block.mlp.gelu
    kinds: Any = {"GELU": "Gelu", "QuickGELU": "QuickGelu"}
    activation = kinds.get(type(layer).__name__)
    is_plain = activation and getattr(layer, "approximate", "none") == "none"
    is_plain = is_plain and all(isinstance(norm, torch.nn.LayerNorm) for norm in norms)
    if not is_plain or pairs[2][0].size(1) % MIXED or pairs[5][0].size(1) % 2:
        return None
    qkv, out, up, down = pairs[2:]
    return BlockWeights(norms, qkv, out, up, down, scales, block.attn.num_heads, activation)
