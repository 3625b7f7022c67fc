"""From a vector for each query and class to ``[query images, most ways]``."""

import torch
from torch import Tensor

from pgfsl.graph import EpisodeGraph
from pgfsl.nn.similarity import Metric, similarity
from pgfsl.ops.transfers import nonzero, on_host, select, via_host

ABSENT = -1e4  # finite, since a learned factor on -inf would get a NaN gradient


def by_episode(x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Pads ``[N, ...]`` to ``[episodes, N_max, ...]`` with zeros. Equal counts need no copy.

    Args:
        x: Rows, episode by episode.
        counts: The rows of each episode, ``[episodes]``.

    Returns:
        The padded rows, and a mask of the real ones, ``[episodes, N_max]``.
    """
    longest = int(on_host(counts).max())
    mask = via_host(lambda counts: torch.arange(longest) < counts[:, None], counts)
    if len(x) != mask.numel():
        x = x.new_zeros(mask.numel(), *x.shape[1:]).index_copy_(0, nonzero(mask), x)
    return x.unflatten(0, mask.shape), mask


def class_scores(query: Tensor, classes: Tensor, graph: EpisodeGraph, metric: Metric) -> Tensor:
    """Compares each query with each class of its episode.

    Args:
        query: ``[query images, d]``.
        classes: ``[classes, d]``.
        graph: The episode or batch that they belong to.
        metric: ``"cosine"``, or the negated ``"l2"`` or ``"squared_l2"`` distance.

    Returns:
        ``[query images, most ways]``, with -10,000 past an episode's own ways.
    """
    (q, real), (c, _) = by_episode(query, graph.num_queries), by_episode(classes, graph.num_ways)
    return mask_absent(select(similarity(q, c, metric), real), graph, ABSENT)


def mask_absent(scores: Tensor, graph: EpisodeGraph, value: float = -torch.inf) -> Tensor:
    """Fills the columns past each query's own number of ways. Scale scores before this.

    Args:
        scores: ``[query images, most ways]``.
        graph: The episode or batch that they belong to.
        value: What to fill in.

    Returns:
        ``[query images, most ways]``.
    """
    if on_host(graph.num_ways).min() == scores.size(1):
        return scores
    ways = graph.num_ways.repeat_interleave(graph.num_queries, output_size=len(scores))
    absent = torch.arange(scores.size(1), device=scores.device) >= ways[:, None]
    return scores.masked_fill(absent, value)
