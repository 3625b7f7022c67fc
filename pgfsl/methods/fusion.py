"""Fusion. docs/fusion.md has its equations, and what each part is worth."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pgfsl.graph import (
    ClassMaskedCosine,
    EdgeType,
    EpisodeGraph,
    NodeType,
    RivalEdges,
    Role,
    add_edges,
)
from pgfsl.methods import Head, LinearHead, Method, register_method
from pgfsl.methods.base import apply_head
from pgfsl.methods.class_patches import supports
from pgfsl.methods.feature_sets import padded, sets_of
from pgfsl.methods.fusion_readings import find_patches, read_patches
from pgfsl.methods.fusion_ridge import solve
from pgfsl.methods.heads import Sets
from pgfsl.methods.options import (
    BALANCED_HELP,
    CLIP,
    CLIP_B32,
    DINOV2_S,
    NETWORK_HELP,
    MethodOptions,
    Needs,
    References,
    Settings,
)
from pgfsl.methods.pile import Learned, Pile, Voting, piles, read_network
from pgfsl.methods.pile_head import pile_head
from pgfsl.nn import by_episode
from pgfsl.options import option

PROMPTS = (
    "a photo of a {}.",
    "a photo of the {}.",
    "a blurry photo of a {}.",
    "itap of a {}.",
    "a bad photo of the {}.",
    "a photo of the large {}.",
    "a photo of the small {}.",
    "a low resolution photo of a {}.",
)


@dataclass(frozen=True)
class FusionOptions(MethodOptions):
    """Two frozen encoders, a patch graph and the class names in one head. Needs no training."""

    clip: str = option(CLIP_B32, "The second encoder, an open_clip MODEL[:TAG]; or none.")
    names: bool = option(True, "Read class names, as far as the support bears them out.")
    weighing: Literal["cues", "evidence", "fixed"] = option(
        "cues",
        "What weighs the sources: their left-out accuracies (evidence); those and cues that hold "
        "for the default backbone (cues); or nothing, without middle layers or patches (fixed).",
    )
    transductive: bool = option(False, "Let the queries pass messages to each other.")
    propagation: Literal["network", "voting"] = option(
        "network", "What passes messages: the learned graph network, or plain neighbour voting."
    )
    network: str | None = option(None, NETWORK_HELP)
    balanced: bool = option(False, BALANCED_HELP)

    def portable(self) -> Self:
        return replace(self, network=None)

    def needs(self) -> Needs:
        weighs = self.weighing != "fixed"
        layers = weighs or self.propagation == "network"
        if self.clip == "none":
            return Needs(crop=False, layers=layers, grid=weighs)
        return Needs(
            text=self.clip if self.names else None,
            prompts=PROMPTS,
            text_optional=True,
            backbones={CLIP: (self.clip, None)},
            concepts=CLIP,
            crop=False,
            int8=True,
            layers=layers,
            grid=weighs,
        )

    def references(self) -> References:
        if self.clip == "none":
            return super().references()
        return {
            "prototypes, backbone": ("protonet", {}),
            "prototypes, CLIP": ("protonet", {"features": CLIP}),
            "zero-shot, CLIP": ("zeroshot", {"features": CLIP}),
        }

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        usual = {"backbone": DINOV2_S, "image_size": 224}  # its own size is 518
        defaults = usual if given.get("backbone", DINOV2_S) == DINOV2_S else {}
        is_usual = all((given.get(key) or value) == value for key, value in usual.items())
        return defaults if is_usual or given.get("network") else defaults | {"weighing": "evidence"}

    @classmethod
    def upgraded(cls, stored: Settings, version: int) -> dict[str, Any]:
        former = {"propagation": "voting", "weighing": "fixed"} if version == 1 else {}
        return {**former, **stored}


@register_method("fusion", FusionOptions)
class Fusion(Method):
    """Reads the global tokens, every named feature set, and any patches and ``text``."""

    reads_unlabelled = True
    scale_prior = 0.25

    def __init__(self, options: FusionOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        self.transductive = options.transductive
        self.assumes_balance = options.transductive and options.balanced
        self.reads_names = options.names
        self.weighing = options.weighing
        network, gate = read_network(options.network)
        self.spread = Learned(network) if options.propagation == "network" else Voting()
        self.gate = None if self.weighing == "fixed" else gate

    def reads_patches(self, graph: EpisodeGraph) -> bool:
        """Whether the patch graph is one of the sources for ``graph``."""
        return self.gate is not None and graph.patch_types[0] == NodeType.SUPPORT_PATCH

    def patch_weights(self, graph: EpisodeGraph) -> Tensor:
        """As `PatSiML.patch_weights`. Images beyond the 16 of a class that it reads weigh 0."""
        return torch.cat([find_patches(support)[0].weights for support in supports(graph)])

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        if not (self.transductive or self.reads_patches(graph)):
            return super().with_edges(graph)
        if self.reads_patches(graph) and not graph.lists(EdgeType.CLASS):
            graph = RivalEdges()(ClassMaskedCosine()(graph))
        if not self.transductive or graph.lists(EdgeType.VIEW):
            return graph
        nodes = graph.image_nodes.split(graph.num_images.tolist())
        edges, views, weights = zip(*map(self.spread.edges, piles(graph)), strict=True)
        edge_index = torch.cat([own[ends] for own, ends in zip(nodes, edges, strict=True)], 1)
        weight, view = torch.cat(weights).to(graph.x), torch.cat(views)
        return add_edges(graph, edge_index, weight, EdgeType.VIEW, edge_view=view)

    def fit(self, graph: EpisodeGraph) -> Head:
        return self.scaled_head(graph, 1.0)

    def scores(self, graph: EpisodeGraph) -> Tensor:
        if self.transductive:
            return self.scaled_logits(graph, 1.0)
        return apply_head(self.fit(graph), graph, patches=self.reads_patches(graph))

    def scaled_logits(self, graph: EpisodeGraph, scale: float) -> Tensor:
        whole, out = self._support_head(graph, scale), []
        for i, pile in enumerate(piles(graph)):
            logits = whole.episode(i, pile.labels.size(1))({**pile.sets, **pile.patches})
            if (is_query := pile.role == Role.QUERY).any():
                logits, _ = self.spread(pile, logits, self.assumes_balance)
            out.append(pad(logits[is_query], (0, whole.bias.size(2) - logits.size(1))))
        return torch.cat(out)

    def scaled_head(self, graph: EpisodeGraph, scale: float) -> Head:
        head = self._support_head(graph, scale)
        if not graph.num_unlabelled.any():
            return head
        learned = (
            self._learn(pile.without_queries(), head.episode(i, pile.labels.size(1)))
            for i, pile in enumerate(piles(graph))
        )
        weights, biases, factors = zip(*learned, strict=True)
        ways, shapes = head.bias.size(2), {k: w for own in weights for k, w in own.items()}

        def stacked(tensors: Iterable[Tensor]) -> Tensor:
            return torch.stack([pad(x, (0, ways - x.size(1))) for x in tensors])

        joined = {k: stacked(own.get(k, 0 * w) for own in weights) for k, w in shapes.items()}
        if head.patches:
            head.patches.gain = head.patches.gain * torch.stack(factors)
        out = LinearHead(joined, stacked(biases), head.patches)
        out.facts = head.facts
        return out

    def _learn(self, pile: Pile, head: LinearHead) -> tuple[Sets, Tensor, Tensor]:
        """What `pile_head` gives for one episode, whose pile may be empty."""
        if not (free := pile.role[:, None] == Role.UNLABELLED).any():
            weights = {k: head.scale * w[0] for k, w in head.weights_by_set.items()}
            return weights, head.scale * head.bias[0], head.bias.new_full((), head.scale)
        logits, voice = self.spread(pile, first := head({**pile.sets, **pile.patches}))
        beliefs = logits.softmax(1).where(free, pile.labels)
        return pile_head(head, first, pile.sets, beliefs, voice, free)

    def _support_head(self, graph: EpisodeGraph, scale: float) -> LinearHead:
        labels = one_hot(graph.support_y, int(graph.num_ways.max())).to(graph.x.dtype)
        named = self.reads_names and "text" in graph
        head = solve(
            padded(sets_of(graph, Role.SUPPORT), graph.num_support),
            by_episode(labels, graph.num_support)[0],
            by_episode(graph.text, graph.num_ways)[0] if named else None,
            self.gate,
            read_patches(supports(graph)) if self.reads_patches(graph) else None,
            cues=self.weighing == "cues",
        )
        head.scale = scale
        return head
