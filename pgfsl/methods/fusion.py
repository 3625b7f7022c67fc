"""Fusion. docs/fusion.md has its equations, and what each part is worth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from pgfsl.errors import InputError
from pgfsl.graph import EdgeType, EpisodeGraph, Role, add_edges
from pgfsl.methods import Head, LinearHead, Method, register_method
from pgfsl.methods.feature_sets import padded, sets_of
from pgfsl.methods.heads import Sets, views
from pgfsl.methods.options import (
    BALANCED_HELP,
    CLIP,
    CLIP_B32,
    DINOV2_S,
    GLOBAL,
    NETWORK_HELP,
    MethodOptions,
    Needs,
    References,
    Settings,
)
from pgfsl.methods.pile import Learned, Pile, Voting, piles
from pgfsl.methods.pile_head import pile_head
from pgfsl.nn import by_episode
from pgfsl.ops.neighbours import gram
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
    """Two frozen encoders and the class names in one closed-form head. Needs no training."""

    clip: str = option(CLIP_B32, "The second encoder, an open_clip MODEL[:TAG]; or none.")
    names: bool = option(True, "Read class names, as far as the support bears them out.")
    transductive: bool = option(False, "Let the queries pass messages to each other.")
    propagation: Literal["network", "voting"] = option(
        "network", "What passes messages: the learned graph network, or plain neighbour voting."
    )
    network: str | None = option(None, NETWORK_HELP)
    balanced: bool = option(False, BALANCED_HELP)

    def portable(self) -> Self:
        return replace(self, network=None)

    def needs(self) -> Needs:
        layers = self.propagation == "network"
        if self.clip == "none":
            return Needs(crop=False, layers=layers)
        return Needs(
            text=self.clip if self.names else None,
            prompts=PROMPTS,
            text_optional=True,
            backbones={CLIP: (self.clip, None)},
            concepts=CLIP,
            crop=False,
            int8=True,
            layers=layers,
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
        if given.get("backbone", DINOV2_S) != DINOV2_S:
            return {}
        return {"backbone": DINOV2_S, "image_size": 224}  # its own size is 518

    @classmethod
    def upgraded(cls, stored: Settings, version: int) -> dict[str, Any]:
        return {"propagation": "voting", **stored} if version == 1 else dict(stored)


@register_method("fusion", FusionOptions)
class Fusion(Method):
    """Reads the global tokens, every named feature set, and ``text`` if the graph has it."""

    reads_unlabelled = True
    scale_prior = 0.25

    def __init__(self, options: FusionOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        self.transductive = options.transductive
        self.assumes_balance = options.transductive and options.balanced
        self.reads_names = options.names
        self.spread = Learned(options.network) if options.propagation == "network" else Voting()

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        if not self.transductive:
            return super().with_edges(graph)
        if graph.lists(EdgeType.VIEW):
            return graph
        nodes = graph.image_nodes.split(graph.num_images.tolist())
        edges, views, weights = zip(*map(self.spread.edges, piles(graph)), strict=True)
        edge_index = torch.cat([own[ends] for own, ends in zip(nodes, edges, strict=True)], 1)
        weight, view = torch.cat(weights).to(graph.x), torch.cat(views)
        return add_edges(graph, edge_index, weight, EdgeType.VIEW, edge_view=view)

    def fit(self, graph: EpisodeGraph) -> Head:
        return self.scaled_head(graph, 1.0)

    def scores(self, graph: EpisodeGraph) -> Tensor:
        return self.scaled_logits(graph, 1.0) if self.transductive else super().scores(graph)

    def scaled_logits(self, graph: EpisodeGraph, scale: float) -> Tensor:
        out, ways = [], int(graph.num_ways.max())
        for pile, head in self._episodes(graph, scale):
            logits, is_query = head(pile.sets), pile.role == Role.QUERY
            if is_query.any():
                logits, _ = self.spread(pile, logits, self.assumes_balance)
            out.append(pad(logits[is_query], (0, ways - logits.size(1))))
        return torch.cat(out)

    def scaled_head(self, graph: EpisodeGraph, scale: float) -> Head:
        head = self._support_head(graph, scale)
        if not graph.num_unlabelled.any():
            return head
        parts = [
            self._learn(pile.without_queries(), own) for pile, own in self._episodes(graph, scale)
        ]
        ways, shapes = head.bias.size(2), {k: w for weights, _ in parts for k, w in weights.items()}

        def stacked(tensors: Iterable[Tensor]) -> Tensor:
            return torch.stack([pad(x, (0, ways - x.size(1))) for x in tensors])

        weights = {k: stacked(own.get(k, 0 * w) for own, _ in parts) for k, w in shapes.items()}
        learned = LinearHead(weights, stacked(bias for _, bias in parts))
        learned.facts = head.facts
        return learned

    def _learn(self, pile: Pile, head: LinearHead) -> tuple[Sets, Tensor]:
        """The weights and bias of one episode's head, once it has learned from the pile."""
        if not (free := pile.role[:, None] == Role.UNLABELLED).any():
            return {
                k: head.scale * w[0] for k, w in head.weights_by_set.items()
            }, head.scale * head.bias[0]
        logits, voice = self.spread(pile, head(pile.sets))
        return pile_head(head, pile.sets, logits.softmax(1).where(free, pile.labels), voice, free)

    def _support_head(self, graph: EpisodeGraph, scale: float) -> LinearHead:
        labels = one_hot(graph.support_y, int(graph.num_ways.max())).to(graph.x.dtype)
        named = self.reads_names and "text" in graph
        head = solve(
            padded(sets_of(graph, Role.SUPPORT), graph.num_support),
            by_episode(labels, graph.num_support)[0],
            by_episode(graph.text, graph.num_ways)[0] if named else None,
        )
        head.scale = scale
        return head

    def _episodes(self, graph: EpisodeGraph, scale: float) -> Iterator[tuple[Pile, LinearHead]]:
        """Each episode's images, and its part of the head that the supports give."""
        whole = self._support_head(graph, scale)
        for i, pile in enumerate(piles(graph)):
            own = slice(i, i + 1), slice(None), slice(pile.labels.size(1))
            head = LinearHead({k: w[own] for k, w in whole.weights_by_set.items()}, whole.bias[own])
            head.scale = scale
            yield pile, head


CLIP_SCALE = 100.0  # on cosines, as CLIP was trained
TRUSTS = (0.0, 0.25, 0.5, 1.0, 2.0)  # factors on the zero-shot logits, equally likely at first


@dataclass(frozen=True)
class Constants:
    """Fitted together on validation classes."""

    ridge: float = 0.25
    scale: float = 18.5  # of the logits
    scale_by_ways: float = 0.12
    scale_by_spread: float = 0.13
    scale_by_shots: float = 0.13
    scale_by_rarity: float = 1.3
    scale_by_trust: float = -0.3
    clip_by_trust: float = -0.6
    names: float = 0.75  # their weight at a trust of 1
    names_centring: float = 0.43
    names_residual: float = 0.24


def solve(support: Sets, labels: Tensor, text: Tensor | None) -> LinearHead:
    """``labels`` are one-hot, ``[episodes, images, classes]``, and zero where either is padding."""
    c, unit = (
        Constants(),
        {name: normalize(x, dim=-1) for name, x in support.items() if x.dim() == 3},
    )
    shots = labels.sum(-2, keepdim=True)
    present, rarity = shots > 0, 1 / shots.clamp(min=1)
    ways = present.sum(-1, keepdim=True).to(labels.dtype)
    share = (labels * rarity).sum(-1, keepdim=True) / ways  # every class counts equally

    trust = torch.zeros_like(ways)
    if text is not None:
        space = _space_of(text, unit)
        names = CLIP_SCALE * normalize(text, dim=-1).mT
        zero_shot = unit[space] @ names
        trust = _trust(zero_shot, labels, present)

    # Each view is centred on the support and scaled to its part of a total variance of 1.
    means = {name: share.mT @ unit[name] for name in views(support)}
    centred = {name: unit[name] - mean for name, mean in means.items()}
    spreads = torch.stack([share.mT @ x.square().sum(-1, True) for x in centred.values()])
    spreads = (spreads / (1 - share.mT @ share)).clamp(min=1e-6)
    parts = torch.stack([c.clip_by_trust * trust * (name != GLOBAL) for name in centred])
    gains = dict(zip(centred, (parts.softmax(0) / spreads).sqrt(), strict=True))
    x = torch.cat([gains[name] * view for name, view in centred.items()], -1)

    mean_rarity = (rarity * present).sum(-1, keepdim=True) / ways
    log_scale = (
        c.scale_by_ways * (ways / 5).log()
        + c.scale_by_spread * spreads.log().mean(0)
        + c.scale_by_shots * (mean_rarity - 1)
        + c.scale_by_rarity * (rarity - mean_rarity)
        + c.scale_by_trust * trust
    )
    targets = c.scale * log_scale.exp() * (labels - 1 / ways)
    if text is not None:  # the regression takes back part of what the names say of the support
        targets = targets - c.names_residual * c.names * trust * zero_shot

    solved = ridge(x, targets, share * shots.sum(-1, keepdim=True), c.ridge)
    blocks = solved.split([mean.size(-1) for mean in means.values()], -2)
    weights = {name: gains[name] * block for name, block in zip(gains, blocks, strict=True)}
    bias = -torch.stack([means[name] @ w for name, w in weights.items()]).sum(0)
    if text is not None:
        weights[space] = weights.get(space, 0) + c.names * trust * names
        bias = bias - c.names_centring * c.names * trust * (share.mT @ zero_shot)
    head = LinearHead(weights, bias)
    if text is not None and len(trust) == 1:
        head.facts["name_trust"] = float(trust.detach())
    return head


def ridge(x: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """The ``W`` that minimises ``Σ weights · |x W - targets|² + penalty · |W|²``."""
    x, targets = weights.sqrt() * x, weights.sqrt() * targets
    images, channels = x.shape[-2:]
    penalties = penalty * torch.eye(min(images, channels)).to(x)
    if images < channels:
        return x.mT @ torch.linalg.solve(gram(x) + penalties, targets)
    return torch.linalg.solve(gram(x.mT) + penalties, x.mT @ targets)


def _trust(zero_shot: Tensor, labels: Tensor, present: Tensor) -> Tensor:
    """The posterior mean of ``TRUSTS``, from how likely each makes the support's labels."""

    def log_likelihood(factor: float) -> Tensor:
        logits = (factor * zero_shot).masked_fill(~present, -torch.inf)
        return (labels * (logits.log_softmax(-1).where(present, 0))).sum((-2, -1), keepdim=True)

    posterior = torch.stack([log_likelihood(factor) for factor in TRUSTS], -1).softmax(-1)
    return posterior @ posterior.new_tensor(TRUSTS)


def _space_of(text: Tensor, sets: Sets) -> str:
    for name in (CLIP, GLOBAL):
        if name in sets and sets[name].size(-1) == text.size(-1):
            return name
    raise InputError(
        f"fusion needs class name embeddings as wide as x_{CLIP} or x, not {text.size(-1)} wide."
    )
