"""Nearest neighbours and sums over them, without a value for every pair or edge in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pgfsl.ops.onednn import linear
from pgfsl.ops.selection import topk_indices

TILE = 1 << 22  # similarities held at once
GRAM_STRIPS, MIN_STRIP_ROWS = 12, 128


def gram(x: Tensor) -> Tensor:
    """Equals ``x @ x.mT``. On a CPU it multiplies little more than the upper triangle.

    Args:
        x: ``[..., rows, d]``.

    Returns:
        ``[..., rows, rows]``.
    """
    rows = x.size(-2)
    step = MIN_STRIP_ROWS * max(1, rows // (GRAM_STRIPS * MIN_STRIP_ROWS))
    if not x.is_cpu or x.requires_grad or min(rows, x.size(-1)) < 2 * MIN_STRIP_ROWS:
        return x @ x.mT
    out = x.new_empty(*x.shape[:-1], rows)
    for start in range(0, rows, step):
        below, own = x[..., start:, :], x[..., start : start + step, :]
        strip = linear(below, own) if x.dim() == 2 else below @ own.mT
        out[..., start:, start : start + step] = strip
        out[..., start : start + step, start:] = strip.mT
    return out


@torch.no_grad()
def nearest_neighbours(x: Tensor, k: int, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Finds the ``k`` other rows that have the largest dot product with each row.

    Equals ``(x @ x.mT + bias).topk(k)`` with ``-inf`` on the diagonal.

    Args:
        x: ``[groups, rows, d]``.
        k: At most ``rows``.
        bias: ``[groups, rows]``, added to each row's score as a neighbour; ``-inf`` bars it.

    Returns:
        The scores and the neighbours' row numbers, both ``[groups, rows, k]``, best first.
    """
    (groups, rows, _), found = x.shape, []
    step = max(1, TILE // (groups * rows))
    for start in range(0, rows, step):
        part = x[:, start : start + step]
        tile = linear(part, x[0]) if groups == 1 else part @ x.mT
        found.append(_best_others(tile if bias is None else tile.add_(bias[:, None]), start, k))
    scores, indices = zip(*found, strict=True)
    return torch.cat(scores, 1), torch.cat(indices, 1)


@torch.no_grad()
def nearest_in_gram(products: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Equals ``nearest_neighbours(x, k)``, from ``products = gram(x)``, which is left as it was."""
    diagonal = products.diagonal(0, 1, 2).clone()
    found = _best_others(products, 0, k)
    products.diagonal(0, 1, 2).copy_(diagonal)
    return found


def _best_others(tile: Tensor, first_row: int, k: int) -> tuple[Tensor, Tensor]:
    tile.diagonal(first_row, 1, 2).fill_(-torch.inf)
    chosen = topk_indices(tile, k)
    best, order = tile.gather(2, chosen).sort(descending=True)
    return best, chosen.gather(2, order)


def weighted_sum(x: Tensor, edge_index: Tensor, edge_weight: Tensor) -> Tensor:
    """Equals ``scatter(edge_weight[:, None] * x[source], target, dim_size=len(x))``.

    Args:
        x: ``[nodes, channels]``.
        edge_index: ``[2, edges]``; fastest if sorted by target.
        edge_weight: ``[edges]``.

    Returns:
        ``[nodes, channels]``, differentiable once in ``x`` and ``edge_weight``.
    """
    return _bag(x, *_by_target(edge_index, edge_weight, len(x)))


class SymmetricEdges:
    """Edges of fixed weight that all run both ways, sorted once for many calls of `sum`.

    Args:
        edge_index: ``[2, edges]``.
        weight: ``[edges]``, the same in both directions.
        nodes: Their number.
    """

    def __init__(self, edge_index: Tensor, weight: Tensor, nodes: int) -> None:
        self.edge_index, self.weight = edge_index, weight.detach()
        self.sorted = _by_target(edge_index, self.weight, nodes)

    def sum(self, x: Tensor) -> Tensor:
        """Equals ``weighted_sum(x, edge_index, weight)``. Its gradient is the same sum."""
        return _SymmetricSum.apply(x, self)


class _SymmetricSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: SymmetricEdges) -> Tensor:
        ctx.edges = edges
        return _bag(x.detach(), *edges.sorted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.edges.sum(grad), None


def _by_target(edge_index: Tensor, weight: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sources and weights in their targets' order, and where each target's begin."""
    source, target = edge_index
    if (target.diff() < 0).any():
        target, order = target.sort(stable=True)
        source, weight = source[order], weight[order]
    starts = torch.searchsorted(target.contiguous(), torch.arange(nodes, device=target.device))
    return source.contiguous(), weight.contiguous(), starts


def _bag(x: Tensor, source: Tensor, weight: Tensor, starts: Tensor) -> Tensor:
    weight = weight.to(x.dtype)
    return embedding_bag(source, x.contiguous(), starts, mode="sum", per_sample_weights=weight)
