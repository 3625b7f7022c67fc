"""Passing messages over a pile: the images of an episode that have no label."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pgfsl.errors import InputError
from pgfsl.graph import EdgeType, EpisodeGraph, Role, label_features
from pgfsl.graph.neighbours import nearest_edges
from pgfsl.graph.views import view_edges
from pgfsl.methods.feature_sets import patch_sets, sets_of
from pgfsl.methods.heads import Sets, embed
from pgfsl.methods.pile_views import NEIGHBOURS, Edges, pile_graphs, pile_views
from pgfsl.nn import NeighbourVoting
from pgfsl.nn.pile_network import PileNetwork
from pgfsl.nn.source_gate import SourceGate
from pgfsl.nn.transport import equal_shares
from pgfsl.tensor_files import read_tensors

SHIPPED = Path(__file__).with_name("pilenet.safetensors")
KIND, VERSION = "pile network", 1
BALANCE_STEPS = 20
FULL_PILE = 75  # images from which the correction counts in full; among fewer it overreaches


@dataclass(frozen=True)
class Pile:
    """One episode's images. Each tensor has a row per image.

    Attributes:
        labels: One-hot, and zero for an image without one.
        patches: Their padded patches and the counts of those, if they have any.
        edges: Those that the graph lists, if it does.
    """

    sets: Sets
    labels: Tensor
    role: Tensor
    patches: Sets
    edges: Edges | None = None

    def without_queries(self) -> "Pile":
        kept = self.role != Role.QUERY
        sets, patches = ({k: x[kept] for k, x in s.items()} for s in (self.sets, self.patches))
        return Pile(sets, self.labels[kept], self.role[kept], patches)

    def balance(self, logits: Tensor) -> Tensor:
        """Returns log-probabilities that share the images without labels equally among classes."""
        free = (self.role != Role.SUPPORT)[None].to(logits)
        boost = equal_shares(logits.T, free, logits.new_ones(logits.size(1), 1), BALANCE_STEPS)
        return (logits + free.T * boost.T.log()).log_softmax(1)


def piles(graph: EpisodeGraph) -> Iterator[Pile]:
    """Takes a batch apart, since each episode has its own centre and its own matrices."""
    sets, labels, roles = sets_of(graph), label_features(graph)[graph.image_nodes], graph.image_role
    if listed := graph.lists(EdgeType.VIEW):
        own = graph.edge_type == EdgeType.VIEW
        ends, view, weight = (
            graph.image_id[graph.edge_index[:, own]],
            graph.edge_view[own],
            graph.edge_weight[own],
        )
    stop, patches = 0, patch_sets(graph)
    for count, ways in zip(graph.num_images.tolist(), graph.num_ways.tolist(), strict=True):
        rows, edges = slice(stop, stop := stop + count), None
        if listed:
            here = (ends[1] >= rows.start) & (ends[1] < stop)
            edges = ends[:, here] - rows.start, view[here], weight[here]
        own_sets, own_patches = ({k: x[rows] for k, x in s.items()} for s in (sets, patches))
        yield Pile(own_sets, labels[rows, :ways], roles[rows], own_patches, edges)


def read_network(file: str | None) -> tuple[PileNetwork, SourceGate]:
    """Returns the two frozen parts of a trained file; by default, of the one that pgfsl ships."""
    path = Path(file).expanduser() if file else None
    weights = read_tensors(path, kind=KIND, version=VERSION)[0] if path else _shipped()
    with torch.device("meta"):  # draws none of the caller's random numbers
        parts = network_file(network := PileNetwork(), gate := SourceGate())
    try:
        parts.load_state_dict({k: v.clone() for k, v in weights.items()}, assign=True)
    except RuntimeError as error:
        raise InputError(f"{file} is a damaged pgfsl {KIND} file.") from error
    parts.requires_grad_(False)
    return network, gate


def network_file(network: PileNetwork, gate: SourceGate) -> torch.nn.Module:
    """Returns the module whose weights such a file holds."""
    return torch.nn.ModuleDict({"network": network, "gate": gate})


class Learned(torch.nn.Module):
    """Passes messages with a trained `PileNetwork`."""

    def __init__(self, network: PileNetwork) -> None:
        super().__init__()
        self.network = network

    def edges(self, pile: Pile) -> Edges:
        return view_edges(pile_views(pile.sets)[0], NEIGHBOURS)

    def forward(self, pile: Pile, logits: Tensor, balanced: bool = False) -> tuple[Tensor, Tensor]:
        """Returns each image's new logits, and how far it seems to be of any class at all."""
        dtype = self.network.out.weight.dtype
        sets = {name: x.to(dtype) for name, x in pile.sets.items()}
        graphs, kinds = pile_graphs(sets, pile.edges)
        adjust = pile.balance if balanced else None
        rounds, voice = self.network(logits.to(dtype), pile.labels.to(dtype), graphs, kinds, adjust)
        others = max(int((pile.role != Role.SUPPORT).sum()) - 1, 0)
        strength = 1 if balanced else min(others / (FULL_PILE - 1), 1) ** 0.5
        return logits.log_softmax(1).lerp(rounds[-1].to(logits), strength), voice.to(logits)


@cache
def _shipped() -> dict[str, Tensor]:
    return read_tensors(SHIPPED, kind=KIND, version=VERSION)[0]


class Voting(torch.nn.Module):
    """Each image adds its nearest neighbours' probabilities to its logits. Nothing is learned."""

    NEIGHBOURS, VOTE, STEPS = 3, 0.6, 10
    MIN_IMAGES_PER_CLASS = 5  # at which votes count in full; among fewer, neighbours are of others
    DISCOUNT = 0.3  # on the voted logits, since votes are not independent evidence

    def __init__(self) -> None:
        super().__init__()
        self.layer = NeighbourVoting(self.STEPS)

    def edges(self, pile: Pile) -> Edges:
        chosen = nearest_edges(
            embed(pile.sets), pile.role.new_tensor([len(pile.role)]), self.NEIGHBOURS
        )
        edge_index = torch.cat([chosen, chosen.flip(0)], 1)
        return edge_index, torch.zeros_like(edge_index[0]), pile.labels.new_ones(edge_index.size(1))

    def forward(self, pile: Pile, logits: Tensor, balanced: bool = False) -> tuple[Tensor, Tensor]:
        free, (edge_index, _, weight) = pile.role != Role.SUPPORT, pile.edges or self.edges(pile)
        per_class = int(free.sum()) / logits.size(1)
        strength = min(max((per_class - 1) / (self.MIN_IMAGES_PER_CLASS - 1), 0), 1)
        start = logits.where(free[:, None], pile.labels.log())
        voted = self.layer(start, edge_index, self.VOTE * strength * weight)
        voted = (1 - self.DISCOUNT * strength) * voted
        return pile.balance(voted) if balanced else voted, torch.ones_like(logits[:, :1])
