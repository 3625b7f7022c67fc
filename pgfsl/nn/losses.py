"""Losses over a batch of episodes. Each is a mean over episodes, as if they were accumulated."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.utils import cumsum, segment

from pgfsl.graph import EpisodeGraph
from pgfsl.graph.schema import UNKNOWN
from pgfsl.nn.scores import by_episode
from pgfsl.ops.transfers import via_host


def episode_cross_entropy(logits: Tensor, graph: EpisodeGraph) -> Tensor:
    """Computes cross-entropy, in which every episode that has a labelled query weighs the same.

    Args:
        logits: ``[query images, most ways]``.
        graph: Its ``y`` holds the labels. Those of -100 are skipped, as in torch.

    Returns:
        A scalar.
    """
    losses, starts = cross_entropy(logits, graph.y, reduction="none"), cumsum(graph.num_queries)
    labelled = segment((graph.y != UNKNOWN).to(losses), starts)
    means = segment(losses, starts) / labelled.clamp(min=1)
    return means.sum() / labelled.count_nonzero().clamp(min=1)


def prototype_contrastive_loss(
    x: Tensor, class_id: Tensor, num_ways: Tensor, *, squared: bool = True
) -> Tensor:
    r"""PrototypeFormer's Eq. 7, with its sums over the ordered pairs of all an episode's classes:
    :math:`\exp\left(\frac{1}{N} \cdot \frac{\sum_{same} L_2 + 1}{\sum_{cross} L_2 + 1}\right)`.

    Args:
        x: The sub-prototypes, episode by episode, ``[sub-prototypes, d]``.
        class_id: The class of each, counted through the batch.
        num_ways: ``[episodes]``.
        squared: If True, the distances are squared.

    Returns:
        A scalar.
    """
    counts = via_host(
        lambda ways, c: torch.repeat_interleave(ways)[c].bincount(minlength=len(ways)),
        num_ways,
        class_id,
    )
    (points, real), (label, _) = by_episode(x, counts), by_episode(class_id, counts)
    if squared:
        length = points.square().sum(-1)
        distance = length[:, :, None] + length[:, None] - 2 * points @ points.mT
    else:
        distance = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    distance = distance * (real[:, :, None] & real[:, None])
    same = label[:, :, None] == label[:, None]
    ratio = ((distance * same).sum((1, 2)) + 1) / ((distance * ~same).sum((1, 2)) + 1)
    return (ratio / num_ways).exp().mean()
