"""Sums of the L largest dot products, tile by tile, so that no similarity matrix is ever whole."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pgfsl.ops import onednn
from pgfsl.ops.selection import topk_indices, topk_values
from pgfsl.ops.threads import run_on_cores

Tile = tuple[slice, slice, slice]  # episodes, query rows, classes

CPU_TILE, GPU_TILE = 1 << 19, 1 << 27  # similarities held at once
ROW_MULTIPLE = 32  # of a tile's rows; matmuls on other numbers are up to a tenth slower
MIN_PARALLEL_TILES = 8  # fewer are done before torch's own spinning threads free their cores


@torch.compiler.disable
def top_l_sum(
    query: Tensor, support: Tensor, top_l: int, dtype: torch.dtype | None = None
) -> Tensor:
    """For each query row and class, the sum of the ``top_l`` largest dot products.

    Equals ``einsum("erd,ecsd->ercs", query, support).topk(top_l).values.sum(-1)``.

    Shapes: ``[episodes, rows, d]`` and ``[episodes, classes, size, d]`` give
    ``[episodes, rows, classes]``. Differentiable once in both. ``dtype`` is that of the products,
    if not the inputs'; sums and gradients keep the inputs'.
    """
    if top_l >= support.size(2):
        return query @ support.sum(2).mT
    support, dtype = support.to(query.dtype), dtype or query.dtype
    if torch.compiler.is_exporting():
        return torch.einsum("erd,ecsd->ercs", query, support).topk(top_l).values.sum(-1)
    if torch.is_grad_enabled() and (query.requires_grad or support.requires_grad):
        return _TopLSum.apply(query, support, top_l, dtype)
    return _forward(query, support.to(dtype), top_l, None)


def _tiles(query: Tensor, support: Tensor) -> Iterator[Tile]:
    budget = CPU_TILE if query.is_cpu else GPU_TILE
    (episodes, classes, size, _), rows = support.shape, query.size(1)
    class_step = min(classes, max(1, int(2 * budget**0.5) // size))
    row_step = min(rows, max(budget // (class_step * size), int(budget**0.5) // 3, 1))
    episode_step = max(1, budget // (row_step * class_step * size))
    if query.is_cpu and row_step * class_step * size * query.size(2) >= onednn.MIN_FLOPS:
        episode_step = 1

    def even(total: int, step: int, multiple: int = 1) -> list[slice]:
        count = -(-total // step)
        multiple = multiple if step > 2 * multiple else 1
        starts = [i * total // count // multiple * multiple for i in range(count)]
        return [slice(*ends) for ends in pairwise([*starts, total])]

    parts = even(episodes, episode_step), even(rows, row_step, ROW_MULTIPLE)
    return product(*parts, even(classes, class_step))


def _forward(query: Tensor, support: Tensor, top_l: int, chosen: Tensor | None) -> Tensor:
    """Compute the sums, and fill ``chosen`` with the support rows that are in them."""
    out, tiles = query.new_empty(*query.shape[:2], support.size(1)), list(_tiles(query, support))

    def work(tile: Tile) -> None:
        episodes, rows, classes = tile
        q, s = query[episodes, rows].to(support.dtype), support[episodes, classes]
        if chosen is None and top_l == 1 and q.size(1) >= 2 * ROW_MULTIPLE:
            # Torch vectorises a maximum across many rows, but not along a short one.
            out[tile] = _products(s.flatten(1, 2), q).unflatten(1, s.shape[1:3]).amax(2).mT
            return
        similarity = _products(q, s.flatten(1, 2)).unflatten(2, s.shape[1:3])
        if chosen is None:
            values = topk_values(similarity, top_l)
        else:
            chosen[tile] = places = topk_indices(similarity, top_l)
            values = similarity.gather(-1, places)
        out[tile] = values.sum(-1, dtype=out.dtype)

    run_on_cores(work, tiles, parallel=query.is_cpu and len(tiles) >= MIN_PARALLEL_TILES)
    return out


def _products(a: Tensor, b: Tensor) -> Tensor:
    """Equals ``a @ b.mT``."""
    return onednn.linear(a[0], b[0])[None] if len(a) == 1 else a @ b.mT


class _TopLSum(torch.autograd.Function):
    """Keeps only the chosen pairs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, support: Tensor, top_l: int, dtype: torch.dtype) -> Tensor:
        index = torch.int16 if support.size(2) < 2**15 else torch.int32
        chosen = query.new_empty(*query.shape[:2], support.size(1), top_l, dtype=index)
        ctx.save_for_backward(query, support, chosen)
        return _forward(query.detach(), support.detach().to(dtype), top_l, chosen)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, support, chosen = (tensor.detach() for tensor in ctx.saved_tensors)
        needed = zip((query, support), ctx.needs_input_grad, strict=False)
        grad_query, grad_support = (t.new_zeros(t.shape) if need else None for t, need in needed)
        few = chosen.size(3) * 12 <= support.size(2)  # gathering rows then beats a matmul
        add = _add_gathered if few else _add_multiplied
        add(grad_query, grad_support, grad, query, support, chosen)
        return grad_query, grad_support, None, None


def _add_multiplied(
    grad_query: Tensor | None,
    grad_support: Tensor | None,
    grad: Tensor,
    query: Tensor,
    support: Tensor,
    chosen: Tensor,
) -> None:
    for tile in _tiles(query, support):
        episodes, rows, classes = tile
        index, s = chosen[tile].long(), support[episodes, classes]
        weight = grad.new_zeros(*index.shape[:3], s.size(2))
        weight = weight.scatter_(3, index, grad[tile][..., None].expand_as(index)).flatten(2)
        if grad_query is not None:
            grad_query[episodes, rows].baddbmm_(weight, s.flatten(1, 2))
        if grad_support is not None:
            grad_support[episodes, classes].flatten(1, 2).baddbmm_(weight.mT, query[episodes, rows])


def _add_gathered(
    grad_query: Tensor | None,
    grad_support: Tensor | None,
    grad: Tensor,
    query: Tensor,
    support: Tensor,
    chosen: Tensor,
) -> None:
    (episodes, rows, _, top_l), size = chosen.shape, support.size(2)
    first = torch.arange(episodes, device=chosen.device)[:, None, None] * size
    for c in range(support.size(1)):
        index = (chosen[:, :, c] + first).view(-1, top_l)  # rows of this class, over all episodes
        weight = grad[:, :, c].reshape(-1, 1)
        if grad_query is not None:
            summed = embedding_bag(index, support[:, c].flatten(0, 1), mode="sum")
            grad_query.view_as(summed).addcmul_(summed, weight)
        if grad_support is not None:
            pairs = index.flatten().argsort(stable=True) // top_l  # query rows, by support row
            counts = pairs.new_zeros(episodes * size)  # `bincount` would wait for a GPU
            counts.index_add_(0, index.flatten(), torch.ones_like(pairs))
            grad_support[:, c] = embedding_bag(
                pairs,
                query.reshape(episodes * rows, -1),
                counts.cumsum(0) - counts,
                mode="sum",
                per_sample_weights=weight[pairs, 0],
            ).view(episodes, size, -1)
