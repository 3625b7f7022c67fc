"""Edge-labelling graph neural networks (Kim et al. 2019).

Nodes stay unit vectors of the tokens' width and their update is residual, the edge network is a
`PairScore`, and there is no batch normalisation: so the untrained network already follows the
backbone's similarity. A class's score is the mean of its edges, not their sum. The queries may be
of any number and in any order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import LeakyReLU, Linear, ModuleList, Sequential
from torch.nn.functional import normalize

from pgfsl.graph import CompleteEdges, EdgeType, EpisodeGraph, node_labels
from pgfsl.methods import Method, register_method
from pgfsl.methods.options import HIDDEN_HELP, SmallNetworkOptions
from pgfsl.nn import DenseEpisodes, Gain, PairScore, by_episode
from pgfsl.options import option


@dataclass(frozen=True)
class EGNNOptions(SmallNetworkOptions):
    """A graph network whose edges say if two images share a class (Kim et al. 2019)."""

    depth: int = option(3, "Layers.", minimum=1, maximum=32)
    hidden_channels: int = option(16, HIDDEN_HELP, minimum=1, maximum=4096)
    temperature: float = option(10.0, "The edge network's first factor on cosines.", minimum=0)


class EdgeLabelling(torch.nn.Module):
    """Updates nodes ``[episodes, n, d]``, then edges ``[episodes, (same, different), n, n]``."""

    def __init__(self, channels: int, hidden: int, temperature: float) -> None:
        super().__init__()
        last = Linear(hidden, channels, bias=False)
        torch.nn.init.zeros_(last.weight)
        self.mlp = Sequential(Linear(3 * channels, hidden, bias=False), LeakyReLU(), last)
        self.pull = Gain(1)
        self.pair = PairScore(channels, hidden, gain=temperature, threshold=0.3)

    def forward(self, h: Tensor, edges: Tensor, linked: Tensor) -> tuple[Tensor, Tensor]:
        edges = edges * linked[:, None]
        same, different = (normalize(edges, p=1, dim=-1).flatten(1, 2) @ h).chunk(2, 1)
        update = self.pull(same - different) + self.mlp(torch.cat([h, same, different], -1))
        h = normalize(h + update, dim=-1)
        score = self.pair(h, h)
        gated = edges * torch.stack([score, -score], 1).sigmoid()
        edges = normalize(gated, p=1, dim=-1) * edges.sum(-1, keepdim=True) + 1e-6
        return h, edges / edges.sum(1, keepdim=True)


@register_method("egnn", EGNNOptions)
class EGNN(Method):
    transductive = reads_unlabelled = True

    def __init__(self, options: EGNNOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        settings = channels, options.hidden_channels, options.temperature
        self.layers = ModuleList(EdgeLabelling(*settings) for _ in range(options.depth))

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        return graph if graph.lists(EdgeType.COMPLETE) else CompleteEdges()(graph)

    def label_edges(self, episodes: DenseEpisodes) -> list[Tensor]:
        """Returns each layer's edges, ``[episodes, (same, different), targets, sources]``."""
        known = episodes.is_support[:, :, None] & episodes.is_support[:, None]
        same = (episodes.labels @ episodes.labels.mT).where(known, 0.5)
        h, edges = episodes.x, [torch.stack([same, 1 - same], 1)]
        linked = episodes.adjacency(EdgeType.COMPLETE)
        for layer in self.layers:
            h, new = layer(h, edges[-1], linked)
            edges.append(new)
        return edges[1:]

    def scores(self, graph: EpisodeGraph) -> Tensor:
        episodes = DenseEpisodes(graph, centre=True)
        return episodes.log_shares(self.label_edges(episodes)[-1][:, 0] @ episodes.shares)

    def loss(self, graph: EpisodeGraph) -> Tensor:
        """The cross-entropy of the queries' edges, in which both kinds of edge weigh the same."""
        episodes = DenseEpisodes(graph, centre=True)
        y, _ = by_episode(node_labels(graph, queries=True)[graph.image_nodes], graph.num_images)
        counted = episodes.adjacency(EdgeType.COMPLETE) & (y[:, :, None] >= 0) & (y[:, None] >= 0)
        counted &= episodes.is_query[:, :, None] | episodes.is_query[:, None]
        same = y[:, :, None] == y[:, None]
        target = (torch.stack([same, ~same], 1) & counted[:, None]).to(episodes.x)
        target = target / target.sum((2, 3), keepdim=True).clamp(min=1)
        *earlier, last = (-(target * e.log()).sum() / len(y) for e in self.label_edges(episodes))
        return (last + sum(earlier) / 2) / len(self.layers)
