"""Relation networks (Sung et al. 2018).

The relation module is a `PairScore` on a query's global token and a class's mean, where the paper
has a CNN on their feature maps. The logits are the relation scores before their sigmoid.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl.graph import EpisodeGraph
from pgfsl.methods import Head, Method, register_method
from pgfsl.methods.heads import Sets
from pgfsl.methods.options import GLOBAL, HIDDEN_HELP, SmallNetworkOptions
from pgfsl.nn import DenseEpisodes, PairScore, by_episode
from pgfsl.options import option


@dataclass(frozen=True)
class RelationOptions(SmallNetworkOptions):
    """A learned comparison of a query with each class's mean (Sung et al. 2018)."""

    hidden_channels: int = option(32, HIDDEN_HELP, minimum=1, maximum=4096)


class RelationHead(Head):
    prototypes: Tensor

    def __init__(self, prototypes: Tensor, relation: PairScore) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)
        self.relation = relation

    def logits(self, query: Sets) -> Tensor:
        return self.relation(normalize(query[GLOBAL], dim=-1), self.prototypes)


@register_method("relation", RelationOptions)
class RelationNetwork(Method):
    def __init__(self, options: RelationOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        self.relation = PairScore(channels, options.hidden_channels, threshold=0.5, symmetric=False)

    def fit(self, graph: EpisodeGraph) -> Head:
        return RelationHead(DenseEpisodes(graph, support_only=True).prototypes(), self.relation)

    def loss(self, graph: EpisodeGraph) -> Tensor:
        """The mean squared error between the relation scores and the one-hot labels."""
        scores = self(graph).sigmoid()
        target = graph.y[:, None] == torch.arange(scores.size(1), device=scores.device)
        errors, _ = by_episode((scores - target.to(scores)).square().sum(1), graph.num_queries)
        labelled, _ = by_episode(graph.y >= 0, graph.num_queries)
        return ((errors * labelled).sum(1) / (labelled.sum(1) * graph.num_ways).clamp(min=1)).mean()
