"""Transductive propagation networks (Liu et al. 2019).

The length scales come from an MLP on centred unit vectors, where the paper has a CNN on feature
maps. The logits are the logarithm of each class's share of the propagated labels, times a learned
factor, and the loss is on the queries alone. The paper's alpha is 0.99 and its k is 20.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Linear, ReLU, Sequential

from pgfsl.graph import EdgeType, EpisodeGraph
from pgfsl.methods import Method, register_method
from pgfsl.methods.options import ALPHA_HELP, NEIGHBOURS_HELP, SmallNetworkOptions
from pgfsl.nn import DenseEpisodes, Diffusion, Gain
from pgfsl.nn.similarity import similarity
from pgfsl.options import option


@dataclass(frozen=True)
class TPNOptions(SmallNetworkOptions):
    """Label propagation with a learned length scale for each image (Liu et al. 2019)."""

    neighbours: int = option(10, NEIGHBOURS_HELP, minimum=1)
    alpha: float = option(0.9, ALPHA_HELP, minimum=0, maximum=0.999)
    length_scale: float = option(0.5, "Every image's length scale before training.", minimum=0.1)


@register_method("tpn", TPNOptions)
class TPN(Method):
    transductive = reads_unlabelled = True

    def __init__(self, options: TPNOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        last = Linear(8, 1)
        self.log_length = Sequential(Linear(channels, 8), ReLU(), last)
        self.diffuse, self.scale = Diffusion(options.alpha), Gain(3)
        for parameter in last.parameters():
            torch.nn.init.zeros_(parameter)

    def weights(self, episodes: DenseEpisodes) -> tuple[Tensor, Tensor]:
        """Returns all pairs' weights and which are edges, each ``[episodes, images, images]``."""
        x = episodes.x / (self.options.length_scale * self.log_length(episodes.x).exp())
        closeness = similarity(x, x, "squared_l2").clamp(max=0)
        linked = episodes.adjacency(EdgeType.NEIGHBOUR)
        if not episodes.graph.lists(EdgeType.NEIGHBOUR):
            k = min(self.options.neighbours, x.size(1))
            nearest = closeness.masked_fill(~linked, -torch.inf).topk(k, sorted=False).indices
            linked &= torch.zeros_like(linked).scatter_(2, nearest, True)
            linked = linked | linked.mT | episodes.real.diag_embed()
        return (closeness / 2).exp(), linked

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        episodes = DenseEpisodes(graph, centre=True)
        weight, linked = self.weights(episodes)
        episode, target, source = linked.nonzero().T
        edges = torch.stack([source, target]) + episode * linked.size(1)
        return episodes.with_edges(edges, weight[linked].detach(), EdgeType.NEIGHBOUR)

    def scores(self, graph: EpisodeGraph) -> Tensor:
        episodes = DenseEpisodes(graph, centre=True)
        weight, linked = self.weights(episodes)
        return self.scale(episodes.log_shares(self.diffuse(episodes.shares, weight * linked)))
