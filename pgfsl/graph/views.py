"""A nearest-neighbour graph for each of several views of an episode's items."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from pgfsl.ops.neighbours import nearest_in_gram, nearest_neighbours

MUTUAL = 4.0  # extra weight on the part of a link that both ends agree on


def view_edges(
    views: Sequence[Tensor], k: int, cosines: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Links one episode's items both ways with their ``k`` nearest, once in every view.

    An item weighs a neighbour by how far its cosine exceeds that of the first item left out. So
    the weights fall to zero at the edge of the neighbourhood, and ties cannot matter.

    Args:
        views: Unit vectors, each ``[items, any width]``.
        k: Neighbours that each item chooses in each view.
        cosines: Of all pairs, ``[views, items, items]``, if they are at hand.

    Returns:
        ``edge_index`` ``[2, edges]`` sorted by target and view, each edge's view, and its weight.
    """
    count, chosen = len(views[0]), min(k + 1, len(views[0]) - 1)
    if cosines is None:
        found = [nearest_neighbours(x[None], chosen) for x in views]
        cosine, source = (torch.cat(part) for part in zip(*found, strict=True))
    else:
        cosine, source = nearest_in_gram(cosines, chosen)  # [views, items, k]
    weight = cosine - cosine[..., -1:]
    weight = (weight / (weight.mean(-1, keepdim=True) + 1e-3)).flatten().repeat(2)
    view, target = (torch.arange(n, device=source.device) for n in source.shape[:2])
    ends = (target[:, None], source), (source, target[:, None])
    keys = torch.cat(
        [((i * len(views) + view[:, None, None]) * count + j).flatten() for i, j in ends]
    )
    keys, edge = keys.unique(return_inverse=True)
    both = scatter(weight, edge)
    weaker = both - scatter(weight, edge, reduce="max")
    slots = keys // count
    return (
        torch.stack([keys % count, slots // len(views)]),
        slots % len(views),
        both + MUTUAL * weaker,
    )
