"""Query-to-class scores from the best-matching patches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import cumsum, scatter

from pgfsl.errors import InputError
from pgfsl.graph import EpisodeGraph
from pgfsl.graph.edges import edge_cosine
from pgfsl.graph.episode import ranks
from pgfsl.graph.sparsify import top_k_mask
from pgfsl.nn.scores import ABSENT, mask_absent
from pgfsl.ops.top_l import top_l_sum
from pgfsl.ops.transfers import select, upload


class PatchMatching(MessagePassing):
    r"""The image-to-class measure of DN4 and PatSiML (Sec. 3.3.2):
    :math:`s(q, c) = \sum_{m \in q} \sum_{n \in \mathrm{top}_L(m, c)} \cos(q_m, s_n)`.

    A query patch is matched among its match edges where the graph lists them, and otherwise, on
    the fused route, among all support patches of its episode. A class with fewer than ``top_l``
    candidates gives all it has. ``reduce="mean"`` averages instead of summing, which is fair to
    classes of unequal size. Set ``products`` to a dtype for the fused route's dot products.

    Args:
        top_l: Matches of each query patch in each class.
        reduce: ``"sum"`` or ``"mean"``, over matches and over a query's patches.

    Shapes:
        ``support`` and ``query`` have a row for each node of ``graph.patch_types``, in the graph's
        order. The output is ``[query images, most ways]``, with -10,000 for absent classes.
    """

    def __init__(self, top_l: int, *, reduce: Literal["sum", "mean"] = "sum") -> None:
        super().__init__(aggr=None, node_dim=0)
        self.top_l, self.reduce = top_l, reduce
        self.products: torch.dtype | None = None

    def forward(self, support: Tensor, query: Tensor, graph: EpisodeGraph) -> Tensor:
        host, (support_type, query_type) = graph.host, graph.patch_types
        support_class = host.class_id[host.subgraph_id[host.mask(support_type)]]
        if (edge_index := graph.match_edges()) is None:
            patch_scores = self._fused(normalize(support, dim=-1), support_class, query, host)
        else:
            is_support, is_query = graph.mask(support_type), graph.mask(query_type)
            if not (is_support[edge_index[0]] & is_query[edge_index[1]]).all():
                raise InputError("Match edges must run from support patches to query patches.")
            ends = zip((is_support, is_query), edge_index, strict=True)
            edge_index = torch.stack([(mask.cumsum(0) - 1)[nodes] for mask, nodes in ends])
            patch_scores = self.propagate(
                edge_index,
                size=(len(support), len(query)),
                cosine=edge_cosine(support, query, edge_index),
                label=upload(ranks(host.num_ways)[support_class], query.device)[edge_index[0]],
                ways=int(host.num_ways.max()),
            )
        counts = query_patch_counts(host)
        image = upload(torch.repeat_interleave(counts), query.device)
        scores = scatter(patch_scores, image, 0, len(counts), self.reduce)
        return mask_absent(scores, graph, ABSENT)

    def message(self, cosine: Tensor) -> Tensor:
        return cosine

    def aggregate(
        self, inputs: Tensor, index: Tensor, dim_size: int, label: Tensor, ways: int
    ) -> Tensor:
        group = index * ways + label  # one for each query patch and class
        best = top_k_mask(inputs, group, self.top_l)
        return scatter(inputs[best], group[best], 0, dim_size * ways, self.reduce).view(-1, ways)

    def _fused(
        self, support: Tensor, support_class: Tensor, query: Tensor, graph: EpisodeGraph
    ) -> Tensor:
        """Returns each query patch's scores, ``[query patches, most ways]``.

        ``support_class`` and ``graph`` are on the host.
        """
        device = query.device
        sizes, by_class = torch.bincount(support_class), support_class.argsort(stable=True)
        if _is_regular(graph, sizes):
            shape = len(graph.num_ways), -1, int(sizes[0])
            s = support.index_select(0, upload(by_class, device)).unflatten(0, shape)
            return self._match(query.unflatten(0, shape[:2]), s).flatten(0, 1)
        first_patch, first_class = cumsum(sizes), cumsum(graph.num_ways)
        first_query = cumsum(query_patch_counts(graph))[cumsum(graph.num_queries)]
        queries = query.split(first_query.diff().tolist())
        out = query.new_zeros(len(query), int(graph.num_ways.max()))
        for (rows, _, size), members in _equal_shapes(graph, sizes, queries).items():
            episode, label = map(torch.tensor, zip(*members, strict=True))
            starts = first_patch[first_class[episode, None] + label, None]
            nodes = upload(by_class[starts + torch.arange(size)], device)
            s = support.index_select(0, nodes.flatten()).unflatten(0, nodes.shape)
            if len(members) == len(queries):
                q = query.unflatten(0, (len(members), -1))
            else:
                q = torch.stack([queries[i] for i, _ in members])
            patches = first_query[episode, None] + torch.arange(rows)
            out[upload(patches, device)[..., None], upload(label, device)[:, None]] = self._match(
                q, s
            )
        return out

    def _match(self, query: Tensor, support: Tensor) -> Tensor:
        """A query patch's length changes none of its rankings, so it is divided out last."""
        lengths = query.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        lengths = lengths * min(self.top_l, support.size(2)) if self.reduce == "mean" else lengths
        return (top_l_sum(query, support, self.top_l, self.products) / lengths).to(query.dtype)

    def __repr__(self) -> str:
        return f"PatchMatching({self.top_l}, reduce={self.reduce!r})"


def query_patch_counts(graph: EpisodeGraph) -> Tensor:
    """Returns the tokens that each query is matched by: its patches, or its global token."""
    return select(graph.patch_counts, graph.is_query_image).clamp(min=1)


def _is_regular(graph: EpisodeGraph, sizes: Tensor) -> bool:
    """Whether all episodes have one shape, and all classes one size."""
    counts = sizes, graph.num_ways, graph.num_queries, graph.patch_counts
    return all(len(set(x.tolist())) == 1 for x in counts) and bool(graph.num_queries[0])


def _equal_shapes(
    graph: EpisodeGraph, sizes: Tensor, queries: Sequence[Tensor]
) -> dict[tuple[int, ...], list[tuple[int, list[int]]]]:
    """Groups ``(episode, labels)`` by ``(query patches, classes, patches per class)``."""
    groups: dict[tuple[int, ...], list[tuple[int, list[int]]]] = defaultdict(list)
    remaining = iter(sizes.tolist())
    for episode, (ways, query) in enumerate(zip(graph.num_ways.tolist(), queries, strict=True)):
        labels = defaultdict(list)
        for label in range(ways):
            labels[next(remaining)].append(label)
        for size, same in labels.items() if len(query) else ():
            groups[len(query), len(same), size].append((episode, same))
    return dict(groups)
