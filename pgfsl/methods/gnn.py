"""Few-shot learning with graph neural networks (Garcia and Bruna 2018).

The paper joins one-hot labels to the features, which ties a network to the order and the number of
its classes. Here the labels are channels of their own, which all share one weight per layer, and
the adjacency sees only how far two nodes' labels agree. All queries share one graph, where the
paper has a graph for each. The adjacency is a `PairScore`, and there is no batch normalisation.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList, Parameter
from torch.nn.functional import leaky_relu, normalize

from pgfsl.graph import CompleteEdges, EdgeType, EpisodeGraph
from pgfsl.methods import Method, register_method
from pgfsl.methods.options import HIDDEN_HELP, SmallNetworkOptions
from pgfsl.nn import DenseEpisodes, Gain, PairScore
from pgfsl.nn.scores import ABSENT
from pgfsl.options import option


@dataclass(frozen=True)
class GNNOptions(SmallNetworkOptions):
    """A graph network that learns its adjacency in each layer (Garcia and Bruna 2018)."""

    depth: int = option(3, "Layers.", minimum=1, maximum=32)
    hidden_channels: int = option(16, HIDDEN_HELP, minimum=1, maximum=4096)
    temperature: float = option(15.0, "The adjacency's first factor on cosines.", minimum=0)


@register_method("gnn", GNNOptions)
class GNN(Method):
    transductive = reads_unlabelled = True

    def __init__(self, options: GNNOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        hidden = options.hidden_channels
        widths = [channels + layer * hidden for layer in range(options.depth)]
        self.pairs = ModuleList(PairScore(w, hidden, gain=options.temperature) for w in widths)
        self.nodes = ModuleList(Linear(2 * w, hidden, bias=False) for w in widths[:-1])
        self.passed = ModuleList(Gain(3) for _ in widths)  # the weight of the labels that arrive
        self.agreement, self.scale = Parameter(torch.zeros(options.depth)), Gain(3)

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        return graph if graph.lists(EdgeType.COMPLETE) else CompleteEdges()(graph)

    def scores(self, graph: EpisodeGraph) -> Tensor:
        episodes = DenseEpisodes(graph, centre=True)
        h, labels, linked = episodes.x, episodes.shares, episodes.adjacency(EdgeType.COMPLETE)
        for layer, pair in enumerate(self.pairs):
            belief = normalize(labels, p=1, dim=-1)
            score = pair(h, h) + self.agreement[layer] * belief @ belief.mT
            adjacency = score.masked_fill(~linked, ABSENT).softmax(-1) * linked
            labels = labels + self.passed[layer](adjacency @ labels)
            if layer < len(self.nodes):
                new = self.nodes[layer](torch.cat([h, adjacency @ h], -1))
                h = torch.cat([h, leaky_relu(new)], -1)
        return self.scale(episodes.log_shares(labels))
