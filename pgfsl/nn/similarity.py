"""Similarities between two sets of vectors. Imports no PyG."""

from math import ceil
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

Metric = Literal["cosine", "l2", "squared_l2"]
TOP_SHARE = 0.2  # of an image's patches, whose cosines `top_mean` averages


def similarity(query: Tensor, classes: Tensor, metric: Metric) -> Tensor:
    """Returns the cosines or negated distances of all pairs, ``[..., queries, classes]``."""
    classes = normalize(classes, dim=-1) if metric == "cosine" else classes
    dot, length = (classes @ query.mT).mT, query.norm(dim=-1, keepdim=True)
    if metric == "cosine":
        return dot / length.clamp(min=1e-12)
    squared = length.square() - 2 * dot + classes.square().sum(-1)[..., None, :]
    return -squared if metric == "squared_l2" else -squared.clamp(min=1e-12).sqrt()


def top_mean(cosines: Tensor, counts: Tensor, top_l: int | None) -> Tensor:
    """Averages the highest of ``[..., patches, ways]`` among the first ``counts`` ``[...]``.

    Those are ``top_l`` patches, or by default a fifth.
    """
    counts = counts[..., None, None].clamp(min=1)
    taken = top_count(counts, top_l)
    place = torch.arange(cosines.size(-2), device=cosines.device)[:, None]
    most = min(top_l or ceil(TOP_SHARE * len(place)), len(place))
    best = cosines.masked_fill(place >= counts, -1).topk(most, -2).values
    return (best * (place[: best.size(-2)] < taken) / taken).sum(-2)


def top_count(counts: Tensor, top_l: int | None) -> Tensor:
    """Returns how many patches `top_mean` averages, of images that have ``counts``."""
    return counts.clamp(max=top_l) if top_l else (TOP_SHARE * counts).round().long().clamp(min=1)
