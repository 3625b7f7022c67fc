"""The nearest-neighbour graph of a pile, which choosing and the report's map share."""

from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.utils import scatter, to_undirected

from pgfsl.methods.feature_sets import Tables, count, deal, take
from pgfsl.methods.heads import Sets, embed, views
from pgfsl.ops.neighbours import gram, nearest_in_gram, weighted_sum

NEIGHBOURS = 8
ONE_WAY_WEIGHT = 0.065  # of an edge between images that are not each other's neighbours
SMOOTHING, SMOOTHING_STEPS = 0.8, 2


def sample(tables: Tables, size: int) -> tuple[Tensor, Sets]:
    """About ``size`` images at most, whatever the pile's order: their rows and their views."""
    rows = deal(tables, ceil(count(tables) / size))[0]
    return rows, take({name: tables[name] for name in views(tables)}, rows, torch.device("cpu"))


def smoothed(sets: Sets) -> tuple[Tensor, Tensor]:
    """Centred unit vectors ``[images, d]``, averaged over their graph, and its ``edge_index``."""
    unit = {name: normalize(x, dim=-1) for name, x in sets.items()}
    x = embed({name: x - x.mean(0) for name, x in unit.items()})
    if not (k := min(NEIGHBOURS, len(x) // 4)):
        return x, torch.empty(2, 0, dtype=torch.long)
    source = nearest_in_gram(gram(x)[None], k)[1].view(-1)
    edges = torch.stack([source, torch.arange(len(x)).repeat_interleave(k)])
    edges, directions = to_undirected(edges, torch.ones(len(source)), len(x))
    weight = torch.where(directions > 1, 1, ONE_WAY_WEIGHT)
    weight /= scatter(weight, edges[1])[edges[1]]
    h = x
    for _ in range(SMOOTHING_STEPS):
        h = x.lerp(weighted_sum(h, edges, weight), SMOOTHING)
    return normalize(h, dim=-1), edges[:, (directions > 1) & (edges[0] < edges[1])]
