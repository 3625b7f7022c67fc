"""The views in which the pile network compares images."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl.graph.views import view_edges
from pgfsl.methods.heads import Sets, views
from pgfsl.methods.options import LAYERS
from pgfsl.nn.evidence import MAX_DENSE_ITEMS, ViewGraphs
from pgfsl.ops.neighbours import gram

NEIGHBOURS = 12
DEPTHS = 4  # of middle layers
Edges = tuple[Tensor, Tensor, Tensor]  # ``edge_index`` between images, their views and weights


def pile_views(sets: Sets) -> tuple[list[Tensor], Tensor]:
    """Returns one episode's views as unit vectors, each ``[images, width]``, and their kinds.

    They are each feature set, their blend, the middle layers of all backbones at each depth, and
    the blend of everything. All are centred on the episode.
    """
    own = [_centred(sets[name]) for name in views(sets)]
    found = [(0, x) for x in own]
    if len(own) > 1:
        found.append((1, _joined(own)))
    if layers := [_centred(sets[name]) for name in sorted(sets) if name.endswith(LAYERS)]:
        depths = [_joined([x[:, depth] for x in layers]) for depth in range(DEPTHS)]
        found += enumerate(depths, 2)
        found.append((2 + DEPTHS, _joined([_joined(own), _joined(depths)])))
    return [x for _, x in found], torch.tensor([kind for kind, _ in found], device=own[0].device)


def pile_graphs(sets: Sets, edges: Edges | None = None) -> tuple[ViewGraphs, Tensor]:
    """Returns one episode's graphs in those views, on ``edges`` if given, and the views' kinds."""
    vectors, kinds = pile_views(sets)
    cosines = _cosines(vectors, kinds.tolist()) if len(vectors[0]) <= MAX_DENSE_ITEMS else None
    edge_index, view, weight = edges or view_edges(vectors, NEIGHBOURS, cosines)
    return ViewGraphs(vectors, edge_index, view, weight.to(vectors[0]), cosines), kinds


def _cosines(vectors: list[Tensor], kinds: list[int]) -> Tensor:
    """``[views, images, images]``. Those of a blend are the mean of its parts'."""
    out, own = vectors[0].new_empty(len(kinds), len(vectors[0]), len(vectors[0])), kinds.count(0)
    for view, (x, kind) in enumerate(zip(vectors, kinds, strict=True)):
        if kind == 1:
            out[view] = out[:own].mean(0)
        elif kind == 2 + DEPTHS:  # the view before the depths is the sets' blend, or the only set
            out[view] = out[view - DEPTHS : view].mean(0).lerp_(out[view - DEPTHS - 1], 0.5)
        else:
            out[view] = gram(x)
    return out


def _centred(x: Tensor) -> Tensor:
    x = normalize(x.detach(), dim=-1)
    return normalize(x - x.mean(0), dim=-1, eps=1e-3)  # what is left of equal images is noise


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) / len(parts) ** 0.5
