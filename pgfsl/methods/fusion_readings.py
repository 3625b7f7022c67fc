"""What a support shows of each of fusion's sources. docs/fusion.md has the equations."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from torch_geometric.utils import scatter

from pgfsl.methods.class_patches import Findings, Support, find, patch_head
from pgfsl.methods.feature_sets import sort_keys
from pgfsl.methods.heads import PatchHead
from pgfsl.nn import ImageConv, PatchContrast, by_episode
from pgfsl.nn.source_gate import Readings, soft_accuracy
from pgfsl.ops.transfers import on_host

MAX_SHOTS, MAX_IMAGES = 16, 4096  # that the patch graph reads, though one of every class
HALF_RELIABLE, MOST_RELIABLE = 10, 64  # left-out images
# Where the cues start to rise, and their limit. On DINOv2-S, whole photos of objects give 0.
NARROW_FROM, CLUTTERED_BELOW, MAX_CUE = 0.34, 0.37, 1.5
_CONTRAST = PatchContrast(ImageConv(2))


class PatchReadings(NamedTuple):
    """The patch graph's left-out accuracy ``[episodes]``, and the two cues ``[episodes, 2]``."""

    accuracy: Tensor
    cues: Tensor


def read_patches(supports: Iterable[Support]) -> tuple[PatchHead, PatchReadings]:
    """Runs the patch graph on each support of a batch."""
    findings, readings = zip(*map(find_patches, supports), strict=True)
    return patch_head(findings), PatchReadings(*map(torch.cat, zip(*readings, strict=True)))


def find_patches(support: Support) -> tuple[Findings, PatchReadings]:
    """Runs the patch graph on one support. The images that a large one leaves out weigh 0."""
    shots = on_host(support.y).bincount()
    most, whole = max(1, min(MAX_SHOTS, MAX_IMAGES // len(shots))), support
    if is_cut := int(shots.max()) > most:
        support = whole.of_images(kept := _rank_in_class(support) < most)
    found = find(_CONTRAST, support)
    labels = one_hot(support.y[found.held_out], len(shots)).to(found.mean)
    with torch.no_grad():
        readings = soft_accuracy(found.held_out_scores, labels)[None], _cues(support)[None]
    if is_cut:
        own = kept.repeat_interleave(whole.counts)
        found = found._replace(
            weights=found.mean.new_zeros(len(own)).masked_scatter(own, found.weights)
        )
    return found, PatchReadings(*readings)


@torch.no_grad()
def read_views(
    views: list[Tensor], is_layer: Tensor, labels: Tensor, patches: PatchReadings | None
) -> Readings:
    """Reads ``views``, each centred and of unit variance, ``[episodes, images, width]``.

    ``labels`` are one-hot, ``[episodes, images, ways]``, and zero where either is padding.
    """
    shots = labels.sum(1, keepdim=True)
    tested = labels * (shots > 1)
    count = tested.sum((1, 2)).clamp(max=MOST_RELIABLE)
    accuracy, crowding = [], []
    for x in views:
        sums = labels.mT @ x
        # The cosine of each image with each class's sum, from which its own part is taken out.
        own, dots = x.square().sum(2, keepdim=True), x @ sums.mT
        sizes = sums.square().sum(2)[:, None] - labels * (2 * dots - own)
        cosines = (dots - labels * own) / (sizes * own).clamp(min=1e-6).sqrt()
        accuracy.append(soft_accuracy(cosines.where(shots > 0, torch.nan), tested))
        crowding.append(_crowding(sums / shots.mT.clamp(min=1), shots[:, 0] > 0))
    crowded = torch.stack(crowding, 1)
    crowded = (crowded - (crowded * ~is_layer).sum(1, True) / (~is_layer).sum()) * ~is_layer
    cues = labels.new_zeros(len(labels), 2) if patches is None else patches.cues
    reliability = count / (count + HALF_RELIABLE)
    return Readings(
        reliability, torch.stack(accuracy, 1), crowded, patches and patches.accuracy, cues
    )


def _crowding(means: Tensor, present: Tensor) -> Tensor:
    """The log-variance of the cosines between class means, shrunk where there are few pairs."""
    unit, real = normalize(means, dim=-1, eps=1e-3), present.to(means)
    ways = real.sum(1)
    pairs = (ways * (ways - 1)).clamp(min=1)
    products = unit @ unit.mT if unit.size(1) < unit.size(2) else unit.mT @ unit  # the same norm
    lengths = unit.square().sum(2)
    mean = (unit.sum(1).square().sum(1) - lengths.sum(1)) / pairs
    variance = (products.square().sum((1, 2)) - lengths.square().sum(1)) / pairs - mean.square()
    free = (pairs / 2 - ways).clamp(min=0)  # centring fixes the others
    return (variance.clamp(min=0) + 1e-3).log() * free / (free + HALF_RELIABLE)


def _cues(support: Support) -> Tensor:
    """A domain is narrow if the patches of different images are alike, and a picture is cluttered
    if its own patches are not.
    """
    tokens, counts, images = support.tokens, support.counts, len(support.y)

    def image_means(x: Tensor) -> Tensor:
        return by_episode(normalize(x, dim=-1), counts)[0].sum(1) / counts[:, None]

    means, others = image_means(tokens), max(images - 1, 1)
    between = (means.sum(0).square().sum() - means.square().sum()) / (images * others)
    within = image_means(tokens - tokens.mean(0)).square().sum() / others
    cues = 6.5 * (between - NARROW_FROM), 2 * (CLUTTERED_BELOW / within.clamp(min=1e-6)).log()
    return torch.stack(cues).clamp(0, MAX_CUE)


def _rank_in_class(support: Support) -> Tensor:
    """Numbers each class's images from 0, in a way that does not depend on their order."""
    order = sort_keys(support.pooled.detach()).to(support.y.device).argsort()
    order = order[support.y[order].argsort(stable=True)]
    place = order.argsort()
    return place - scatter(place, support.y, reduce="min")[support.y]
