"""Leave-one-out subsets of each class's support, as further subgraphs of copied nodes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import cumsum, scatter

from pgfsl.errors import InputError
from pgfsl.graph.attributes import edge_attributes, node_attributes
from pgfsl.graph.cliques import Cliques
from pgfsl.graph.edges import check_edge_count, set_edges
from pgfsl.graph.episode import STRUCTURE, EpisodeGraph, ranks
from pgfsl.graph.schema import NodeType
from pgfsl.ops.transfers import on_host, upload
from pgfsl.options import Options, option


@dataclass(frozen=True)
class LeaveOneOut(Options, BaseTransform):
    """Adds a subgraph for each support image: its class without it (PrototypeFormer, Sec. 3.4).

    The subgraph has copies of the other images' global tokens, and a prototype token that is their
    mean. A class of one image gets none. Each episode's new nodes and subgraphs follow its own.
    Node attributes, and the edges among a class's global tokens and prototype, are copied too.

    Args:
        max_copies: About the most nodes to add per class, since all subsets take shots squared.
            A class that needs more gets fewer subsets, but at least two. The images that they
            leave out are evenly spaced by their distance from the prototype.
    """

    max_copies: int | None = option(None, "About the most nodes to add per class.", minimum=1)

    def forward(self, graph: EpisodeGraph) -> EpisodeGraph:
        host, device = graph.host, graph.x.device
        if host.left_out.any():
            raise InputError("This graph already has its leave-one-out subgraphs.")
        classes, prototypes = len(host.class_id), host.mask(NodeType.PROTOTYPE).nonzero().view(-1)
        class_id, copied, subset = self._subsets(graph)
        copies = graph.x.index_select(0, upload(copied, device))
        old_nodes, new_subgraphs = (torch.arange(len(v)).to(copied) for v in (graph.x, class_id))
        origin = torch.cat([old_nodes, copied, prototypes[class_id]])
        subgraph_id = torch.cat([host.subgraph_id, classes + subset, classes + new_subgraphs])
        edges = None
        if graph.edge_index is not None:
            edges = _copy_edges(graph, upload(origin, device), upload(subgraph_id, device))

        # Regroup nodes and subgraphs by episode.
        means = scatter(copies, upload(subset, device), 0, len(class_id), "mean")
        x, class_id = torch.cat([graph.x, copies, means]), torch.cat([host.class_id, class_id])
        subgraph_episode = torch.repeat_interleave(host.num_ways)[class_id]
        subgraphs, num_subgraphs = (
            subgraph_episode.argsort(stable=True),
            subgraph_episode.bincount(),
        )
        episode, nodes = host.node_episode[origin].sort(stable=True)
        local = ranks(num_subgraphs)[subgraphs.argsort()[subgraph_id]].where(subgraph_id >= 0, -1)
        replaced, renumbered = {"x": x, "local_subgraph": local}, upload(nodes.argsort(), device)
        attributes = node_attributes(graph)
        for key, value in attributes.items():
            value = replaced.get(key, host[key] if key in STRUCTURE else value)
            order = upload(nodes if key in replaced else origin[nodes], value.device)
            graph[key] = upload(value.index_select(0, order), device)
        for key in graph.index_keys():
            graph[key] = renumbered[graph[key]]
        if graph.batch is not None:
            graph.batch = upload(episode, device)
        graph.class_id, graph.left_out, graph.num_subgraphs = (
            upload(v, device) for v in (class_id[subgraphs], subgraphs >= classes, num_subgraphs)
        )
        rows = dict.fromkeys(attributes, episode.bincount())
        graph.record_slices(rows | dict.fromkeys(("class_id", "left_out"), num_subgraphs))
        return graph if edges is None else set_edges(graph, renumbered[edges[0]], edges[1])

    def _subsets(self, graph: EpisodeGraph) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each new subgraph's class, and each copy's original node and new subgraph."""
        support_class = graph.host.support_class
        shots = support_class.bincount()
        order, subsets = support_class.argsort(stable=True), shots * (shots > 1)
        if self.max_copies and shots.max() ** 2 > self.max_copies:
            subsets = subsets.minimum((self.max_copies // shots).clamp(min=2))
            means = graph.tokens(NodeType.PROTOTYPE)[graph.support_class]
            order = on_host((graph.tokens(NodeType.SUPPORT_GLOBAL) - means).norm(dim=1).argsort())
            order = order[support_class[order].argsort(stable=True)]
        images = graph.host.mask(NodeType.SUPPORT_GLOBAL).nonzero().view(-1)[order]
        class_id = torch.repeat_interleave(subsets)
        dropped = (2 * ranks(subsets) + 1) * shots[class_id] // (2 * subsets[class_id])
        subset, place = torch.repeat_interleave(shots[class_id] - 1), ranks(shots[class_id] - 1)
        copied = images[cumsum(shots)[class_id[subset]] + place + (place >= dropped[subset])]
        return class_id, copied, subset


def _copy_edges(
    graph: EpisodeGraph, origin: Tensor, subgraph: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The graph's edges, and one between two copies in a subgraph whose originals are linked."""
    count, attributes = len(graph.x), edge_attributes(graph)
    edges, parents = [graph.edge_index], [torch.arange(graph.num_edges).to(origin)]
    keys, by_key = (graph.edge_index[0] * count + graph.edge_index[1]).sort(stable=True)
    copies = torch.arange(count, len(origin)).to(origin)
    blocks = Cliques(subgraph[count:]).split(copies) if len(copies) else []
    check_edge_count(
        sum(block.numel() * block.size(1) for block in blocks),
        "LeaveOneOut first and then ClassMaskedCosine(k=...)",
    )
    for block in blocks:
        pairs = torch.stack(torch.broadcast_tensors(block[:, None], block[..., None])).flatten(1)
        wanted = origin[pairs[0]] * count + origin[pairs[1]]
        first = torch.searchsorted(keys, wanted)
        found = torch.searchsorted(keys, wanted, right=True) - first
        edges.append(pairs.repeat_interleave(found, 1))
        parents.append(by_key[first.repeat_interleave(found) + ranks(found)])
    parent = torch.cat(parents)
    return torch.cat(edges, 1), {key: value[parent] for key, value in attributes.items()}
