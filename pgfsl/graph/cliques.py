"""Complete subgraphs, held as their membership instead of their edges."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from pgfsl.ops.transfers import on_host, upload


class Cliques:
    """Disjoint complete subgraphs, self-loops included, which a layer takes whole.

    Cliques of one size form a block that is computed in one batched call. Nothing is padded, so
    one huge class costs the others nothing.

    Args:
        index: The clique of each node, ``[nodes]``.
        x: Features whose ``1 + cos`` weights the edges, ``[nodes, d]``; without them, all weigh 1.
    """

    def __init__(self, index: Tensor, x: Tensor | None = None) -> None:
        self.index, self.x = index, x
        index = on_host(index)
        counts = torch.bincount(index)
        self._shapes = [(n, size) for size, n in sorted(Counter(counts.tolist()).items()) if size]
        keys = index if len(self._shapes) == 1 else counts[index] * len(counts) + index
        ordered, order = keys.sort(stable=True)
        self._order = None if ordered.equal(keys) else upload(order, self.index.device)

    def split(self, value: Tensor) -> list[Tensor]:
        """Groups node values into blocks of equal cliques.

        Args:
            value: ``[nodes, ...]``.

        Returns:
            ``[cliques, size, ...]`` for each size, smallest first.
        """
        if self._order is not None:
            value = value.index_select(0, self._order)
        if len(self._shapes) == 1:  # spares the copy that the gradient of `split` makes
            return [value.unflatten(0, self._shapes[0])]
        parts = value.split([count * size for count, size in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def map(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Applies a function to each block.

        Args:
            function: From blocks ``[cliques, size, ...]`` to one such block.
            *values: Each ``[nodes, ...]``.

        Returns:
            Its results in node order, ``[nodes, ...]``.
        """
        blocks = zip(*map(self.split, values), strict=True)
        parts = [function(*block).flatten(0, 1) for block in blocks]
        out = parts[0] if len(parts) == 1 else torch.cat(parts)
        return out if self._order is None else out.index_select(0, self._order.argsort())
