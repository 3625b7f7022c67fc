"""Fusion's head, from one ridge regression on the support. docs/fusion.md has its equations."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from pgfsl.errors import InputError
from pgfsl.methods.fusion_readings import PatchReadings, read_views
from pgfsl.methods.heads import LinearHead, PatchHead, Sets, views
from pgfsl.methods.options import CLIP, GLOBAL, LAYERS
from pgfsl.nn.source_gate import SourceGate, Weights
from pgfsl.ops.neighbours import gram
from pgfsl.ops.transfers import upload

DEPTH = 2  # of the four middle layers. On validation sets the others add nothing to this one
LAYERS_AT_FIRST = -3.5  # the logit of a middle layer's share, where nothing speaks for it
PATCH_SCALE = 30.0  # on the patch graph's cosines
CLIP_SCALE = 100.0  # on cosines, as CLIP was trained
TRUSTS = (0.0, 0.25, 0.5, 1.0, 2.0)  # factors on the zero-shot logits, equally likely at first


@dataclass(frozen=True)
class Constants:
    """Fitted together on validation classes."""

    ridge: float = 0.25
    scale: float = 18.5  # of the logits
    scale_by_ways: float = 0.12
    scale_by_spread: float = 0.13
    scale_by_shots: float = 0.13
    scale_by_rarity: float = 1.3
    scale_by_trust: float = -0.3
    clip_by_trust: float = -0.6
    names: float = 0.75  # their weight at a trust of 1
    names_centring: float = 0.43
    names_residual: float = 0.24


def solve(
    support: Sets,
    labels: Tensor,
    text: Tensor | None,
    gate: SourceGate | None = None,
    patches: tuple[PatchHead, PatchReadings] | None = None,
    *,
    cues: bool = True,
) -> LinearHead:
    """Returns the head of a batch.

    Args:
        support: Feature sets, each ``[episodes, images, ...]``.
        labels: One-hot, ``[episodes, images, classes]``, and zero where either is padding.
        text: The names' embeddings, ``[episodes, classes, width]``.
        gate: Weighs the sources. Without one, the layers and the patches count for nothing.
        patches: What the patch graph found.
        cues: Whether the gate also reads what holds only for the encoders that it was fitted on.
    """
    c = Constants()
    layers = [name for name in sorted(support) if name.endswith(LAYERS)] if gate else []
    unit = {name: normalize(x, dim=-1) for name, x in support.items() if x.dim() == 3}
    unit |= {name: normalize(support[name][:, :, DEPTH], dim=-1) for name in layers}
    shots = labels.sum(-2, keepdim=True)
    present, rarity = shots > 0, 1 / shots.clamp(min=1)
    ways = present.sum(-1, keepdim=True).to(labels.dtype)
    share = (labels * rarity).sum(-1, keepdim=True) / ways  # every class counts equally

    trust = torch.zeros_like(ways)
    if text is not None:
        space = _space_of(text, unit)
        names = CLIP_SCALE * normalize(text, dim=-1).mT
        zero_shot = unit[space] @ names
        trust = _trust(zero_shot, labels, present)

    # Each view is centred on the support and scaled to its part of a total variance of 1.
    tokens = views(support)
    means = {name: share.mT @ unit[name] for name in (*tokens, *layers)}
    centred = [unit[name] - mean for name, mean in means.items()]
    spreads = torch.cat([share.mT @ x.square().sum(-1, True) for x in centred], 2)
    spreads = (spreads / (1 - share.mT @ share)).clamp(min=1e-6)
    centred = [x / spreads[..., i, None].sqrt() for i, x in enumerate(centred)]
    kinds = [name != GLOBAL for name in tokens] + [2 + (name != LAYERS) for name in layers]
    kind = upload(torch.tensor(kinds, dtype=torch.long), labels.device)
    prior = c.clip_by_trust * trust[:, 0] * (kind == 1) + LAYERS_AT_FIRST * (kind > 1)
    chosen = Weights(prior.softmax(1), *prior.new_ones(3, len(prior)))
    if gate:
        readings = read_views(centred, kind > 1, labels, patches and patches[1])
        if not cues:
            readings = readings._replace(cues=0 * readings.cues, crowding=0 * readings.crowding)
        chosen = gate(readings, prior, kind)
    parts = chosen.views[:, None].sqrt()
    x = torch.cat([parts[..., i, None] * view for i, view in enumerate(centred)], -1)
    gains = dict(zip(means, (parts / spreads.sqrt()).split(1, 2), strict=True))
    named = c.names * trust * chosen.names[:, None, None]

    mean_rarity = (rarity * present).sum(-1, keepdim=True) / ways
    log_scale = (
        c.scale_by_ways * (ways / 5).log()
        + c.scale_by_spread * spreads[..., : len(tokens)].log().mean(2, keepdim=True)
        + c.scale_by_shots * (mean_rarity - 1)
        + c.scale_by_rarity * (rarity - mean_rarity)
        + c.scale_by_trust * trust
    )
    targets = c.scale * chosen.ridge[:, None, None] * log_scale.exp() * (labels - 1 / ways)
    if text is not None:  # the regression takes back part of what the names say of the support
        targets = targets - c.names_residual * named * zero_shot

    solved = ridge(x, targets, share * shots.sum(-1, keepdim=True), c.ridge)
    blocks = solved.split([mean.size(-1) for mean in means.values()], -2)
    weights = {name: gains[name] * block for name, block in zip(gains, blocks, strict=True)}
    bias = -torch.stack([means[name] @ w for name, w in weights.items()]).sum(0)
    if text is not None:
        weights[space] = weights.get(space, 0) + named * names
        bias = bias - c.names_centring * named * (share.mT @ zero_shot)
    for name in layers:  # the head takes all depths, end to end
        depths, width = support[name].shape[2:]
        weights[name] = pad(weights[name], (0, 0, DEPTH * width, (depths - DEPTH - 1) * width))
    head = LinearHead(weights, bias)
    if patches:
        gain = PATCH_SCALE * chosen.patches
        head.patches = PatchHead(patches[0].mean, patches[0].class_patches, gain)
    if text is not None and len(trust) == 1:
        head.facts["name_trust"] = float(trust.detach())
    return head


def ridge(x: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """The ``W`` that minimises ``Σ weights · |x W - targets|² + penalty · |W|²``."""
    x, targets = weights.sqrt() * x, weights.sqrt() * targets
    images, channels = x.shape[-2:]
    penalties = penalty * torch.eye(min(images, channels)).to(x)
    if images < channels:
        return x.mT @ torch.linalg.solve(gram(x) + penalties, targets)
    return torch.linalg.solve(gram(x.mT) + penalties, x.mT @ targets)


def _trust(zero_shot: Tensor, labels: Tensor, present: Tensor) -> Tensor:
    """The posterior mean of ``TRUSTS``, from how likely each makes the support's labels."""

    def log_likelihood(factor: float) -> Tensor:
        logits = (factor * zero_shot).masked_fill(~present, -torch.inf)
        return (labels * (logits.log_softmax(-1).where(present, 0))).sum((-2, -1), keepdim=True)

    posterior = torch.stack([log_likelihood(factor) for factor in TRUSTS], -1).softmax(-1)
    return posterior @ posterior.new_tensor(TRUSTS)


def _space_of(text: Tensor, sets: Sets) -> str:
    for name in (CLIP, GLOBAL):
        if name in sets and sets[name].size(-1) == text.size(-1):
            return name
    raise InputError(
        f"fusion needs class name embeddings as wide as x_{CLIP} or x, not {text.size(-1)} wide."
    )
