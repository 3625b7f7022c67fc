"""The two papers in plain PyTorch, on the weights of pgfsl's methods."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize
from torch_geometric.nn import GCNConv


def dense_patsiml(method: Any, support: Tensor, query: Tensor, text: Tensor) -> Tensor:
    """A block per class, one matmul, ``topk``. All episodes are computed at once.

    ``support`` is ``[episodes, ways, shots * patches, d]``, ``query`` ``[episodes, images,
    patches, d]`` and ``text`` ``[episodes, ways, width]``. It matches in the method's precision.
    """
    unit = normalize(support, dim=-1)
    adjacency = 1 + unit @ unit.mT
    root = adjacency.sum(-1, keepdim=True).rsqrt()
    adjacency, h = root * adjacency * root.mT, support
    for conv in method.convs:
        h = (adjacency @ linear(h, conv.lin.weight)).relu()
    return _names_and_matching(method, h, query, text)


def gcnconv_patsiml(method: Any, support: Tensor, query: Tensor, text: Tensor) -> Tensor:
    """The same with PyG's ``GCNConv`` on listed edges."""
    unit, size = normalize(support, dim=-1).flatten(0, 1), support.size(2)
    block, source, target = torch.ones(len(unit), size, size).nonzero().T
    edge_index, weight = (
        block * size + torch.stack([source, target]),
        1 + (unit @ unit.mT).flatten(),
    )
    h = support.flatten(0, 2)
    for conv in method.convs:
        stock = GCNConv(h.size(1), h.size(1), add_self_loops=False, bias=False)
        stock.lin.weight = conv.lin.weight
        h = stock(h, edge_index, weight).relu()
    return _names_and_matching(method, h.view_as(support), query, text)


def _names_and_matching(method: Any, h: Tensor, query: Tensor, text: Tensor) -> Tensor:
    mlp, top_l = method.interaction, method.options.top_l
    joined = torch.cat([h, text[:, :, None].expand(-1, -1, h.size(2), -1)], -1)
    h = h + linear(mlp.lin1(joined).sigmoid(), mlp.lin2.weight, mlp.lin2.bias).sigmoid()
    products = method.matching.products or h.dtype
    rows, columns = (normalize(x, dim=-1).flatten(1, 2).to(products) for x in (query, h))
    cosines = (rows @ columns.mT).view(*query.shape[:3], *h.shape[1:3])
    scores = cosines.topk(top_l, sorted=False).values.sum((2, 4), dtype=h.dtype).flatten(0, 1)
    return method.patch_scale(scores / (query.size(2) * top_l))


def prototypeformer_loss(encoder: Any, support: Tensor, query: Tensor, y: Tensor) -> Tensor:
    """The mean over all episodes, whose supports are one batch and whose subsets are another.

    ``support`` is ``[episodes, ways, shots, d]``, ``query`` ``[episodes, images, d]`` and ``y``
    ``[episodes * images]``.
    """
    episodes, ways, shots, width = support.shape

    def extract(sets: Tensor) -> Tensor:
        sets = sets.flatten(0, -3)
        out = encoder(torch.cat([sets.mean(1, keepdim=True), sets], 1))
        return out[:, 0].reshape(episodes, -1, width)

    kept = (~torch.eye(shots, dtype=torch.bool)).nonzero()[:, 1].view(shots, -1)
    prototypes, parts = extract(support), extract(support[:, :, kept])
    label = torch.arange(ways).repeat_interleave(shots)
    distance, same = torch.cdist(parts, parts).square(), label[:, None] == label
    ratio = (distance[:, same].sum(1) + 1) / (distance[:, ~same].sum(1) + 1)
    logits = -torch.cdist(query, prototypes).square().flatten(0, 1)
    return cross_entropy(logits, y) + (ratio / ways).exp().mean()
