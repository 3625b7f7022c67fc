"""The weights of timm's and open_clip's plain vision transformers, by their roles."""

from typing import Any

import torch
from torch.nn import Conv2d, Identity, LayerNorm
from torch.nn.functional import pad

from pgfsl.encoders.backbone import Backbone
from pgfsl.ops.int8 import MIXED, BlockWeights, VitWeights

# A block's parameters in timm and in open_clip. "{}" is "weight" or "bias".
_TIMM = "norm1.{}", "norm2.{}", "attn.qkv.{}", "attn.proj.{}", "mlp.fc1.{}", "mlp.fc2.{}"
_CLIP = "ln_1.{}", "ln_2.{}", "attn.in_proj_{}", "attn.out_proj.{}", "mlp.c_fc.{}", "mlp.c_proj.{}"
_NAMES = {"Block": (_TIMM, "ls{}.gamma"), "ResidualAttentionBlock": (_CLIP, "ls_{}.gamma")}
_ACTIVATIONS: Any = {"GELU": "Gelu", "QuickGELU": "QuickGelu"}


@torch.no_grad()
def vit_weights(backbone: Backbone) -> VitWeights | None:
    """Returns None unless the model is such a transformer, and answers with its class token."""
    model = backbone.model
    if type(model).__name__ != "VisionTransformer" or model.attn_pool is not None:
        return None
    stem: Any
    extras: tuple[Any, ...]
    if is_timm := hasattr(model, "blocks"):
        stem, blocks, projection = getattr(model.patch_embed, "proj", None), model.blocks, None
        norms, pool = (model.norm_pre, model.norm), model.global_pool
        extras = getattr(model.patch_embed, "norm", None), model.fc_norm
    else:
        stem, blocks, projection = model.conv1, model.transformer.resblocks, model.proj
        norms, pool, extras = (model.ln_pre, model.ln_post), model.pool_type, ()
    weights = list(filter(None, map(_block_weights, blocks)))
    is_plain = (
        type(stem) is Conv2d
        and pool in ("token", "tok")
        and all(isinstance(layer, Identity) for layer in extras)
        and all(isinstance(norm, LayerNorm | Identity) for norm in norms)
        and not getattr(getattr(model, "patch_embed", None), "dynamic_img_pad", False)
    )
    if not is_plain or len(weights) < max(len(blocks), 2):
        return None
    if is_timm:  # what it adds to patches that are all zero
        size = backbone.preprocess.size
        offsets = model._pos_embed(0 * model.patch_embed(torch.zeros(1, 3, size, size)))[0]
        prefix = model.num_prefix_tokens
    else:
        positions, prefix = model.positional_embedding, 1
        offsets = positions + pad(model.class_embedding[None], (0, 0, 0, len(positions) - 1))
    first, last = (norm if isinstance(norm, LayerNorm) else None for norm in norms)
    return VitWeights(stem, prefix, offsets, first, weights, last, projection)


def _block_weights(block: Any) -> BlockWeights | None:
    """None for a block with any other layer, such as a gate, or one that lacks a bias."""
    if type(block).__name__ not in _NAMES:
        return None
    (names, scale_name), left = _NAMES[type(block).__name__], dict(block.named_parameters())
    pairs: Any = [tuple(left.pop(n.format(k), None) for k in ("weight", "bias")) for n in names]
    scales: Any = tuple(left.pop(scale_name.format(i), torch.ones(())) for i in (1, 2))
    if left or any(x is None for pair in pairs for x in pair):
        return None
    norms: Any = tuple(block.get_submodule(name.removesuffix(".{}")) for name in names[:2])
    qkv, out, up, down = pairs[2:]
    layer = block.mlp.act if names is _TIMM else block.mlp.gelu
    is_plain = (
        (activation := _ACTIVATIONS.get(type(layer).__name__))
        and getattr(layer, "approximate", "none") == "none"
        and all(isinstance(norm, LayerNorm) for norm in norms)
        and qkv[0].size(1) % MIXED == down[0].size(1) % 2 == 0
    )
    heads = block.attn.num_heads
    return BlockWeights(norms, qkv, out, up, down, scales, heads, activation) if is_plain else None
