"""PatSiML. docs/patsiml.md has its equations, and the worth of each departure from them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Identity, ModuleList
from torch_geometric.utils import scatter

from pgfsl.errors import InputError
from pgfsl.graph import ClassMaskedCosine, EpisodeGraph, NodeType, QueryEdges, RivalEdges, Role
from pgfsl.methods import Head, Method, PrototypeHead, register_method
from pgfsl.methods.base import Classes, apply_head
from pgfsl.methods.feature_sets import patch_counts
from pgfsl.methods.heads import MatchingHead
from pgfsl.methods.options import (
    PROMPT_HELP,
    VARIANT_HELP,
    MethodOptions,
    Needs,
    Settings,
)
from pgfsl.methods.patch_graph import PatchGraph
from pgfsl.nn import (
    ChannelInteraction,
    ClassConv,
    Gain,
    PatchMatching,
    Standardize,
    Whitening,
    by_episode,
    episode_cross_entropy,
    mask_absent,
)
from pgfsl.nn.matching import query_patch_counts
from pgfsl.ops.transfers import select
from pgfsl.options import option


@dataclass(frozen=True)
class PatSiMLOptions(MethodOptions):
    """PatSiML: a GCN over each class's patches, class names, and patch matching."""

    variant: Literal["tuned", "literal"] = option("tuned", VARIANT_HELP)
    edges: Literal["contrast", "complete"] | None = option(
        None,
        "Weigh the support patches by class edges set against the other classes' edges (tuned), "
        "or update them on each class's complete graph (literal).",
    )
    norm: Literal["sym", "rw"] = option("sym", "Normalisation of the adjacency.")
    adjacency: Literal["cosine", "simple"] = option("cosine", "Edge weights: by cosine, or 1.")
    steps: int = option(2, "GCN steps; 0 turns the graph off.", minimum=0, maximum=64)
    top_l: int | None = option(
        None,
        "A query's best patches that count, by default a fifth. With complete edges, the support "
        "patches that each is matched with: 9 if tuned, 1 if literal.",
        minimum=1,
    )
    text: str = option("clip", "Embeds class names: clip, sbert, glove, a vectors file, or none.")
    prompt: str | None = option(None, PROMPT_HELP)
    text_lr: float | None = option(
        None, "Learning rate of the text layers, if not --lr.", minimum=0
    )
    residual: bool | None = option(None, "Add each GCN step to its input. On if tuned.")
    centre_text: bool | None = option(None, "Centre and scale the text modulation. On if tuned.")
    whiten: bool | None = option(None, "Whiten by the training classes. On if tuned.")
    match: Literal["patches", "prototypes", "both"] | None = option(
        None,
        "What a query is scored against: patches if literal; both if tuned, or prototypes with "
        "--steps 0.",
    )
    visual_loss: float | None = option(
        None, "Weight of a second loss, on the scores without names. 0 by default.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        tuned = self.variant == "tuned"
        self.fill(edges="contrast" if tuned else "complete", visual_loss=0.0)
        self.fill(residual=tuned, centre_text=tuned, whiten=tuned)
        self.fill(match=("both" if self.steps else "prototypes") if tuned else "patches")
        if self.edges == "complete":
            self.fill(top_l=9 if tuned else 1)

    def needs(self) -> Needs:
        text = None if self.text == "none" else self.text
        patches = self.edges == "complete" or self.match != "prototypes"
        return Needs(patches=patches, text=text, prompts=(self.prompt,) if self.prompt else ())

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        defaults, own = {"train_queries": min(5, given.get("queries", 5))}, cls.pick(given)
        frozen = not (given.get("finetune") or given.get("preset"))
        if frozen and (own.edges, own.text) == ("contrast", "none"):
            defaults["epochs"] = 0  # only the logits' scale is left to learn
        return defaults

    @classmethod
    def upgraded(cls, stored: Settings, version: int) -> dict[str, Any]:
        return {"edges": "complete", **stored} if version == 1 else dict(stored)

    @classmethod
    def paper(cls, given: Settings) -> dict[str, Any]:
        if not given.get("backbone"):
            raise InputError(
                "The paper's backbone is pretrained on the training classes alone. Make one with "
                "`pgfsl pretrain --preset paper` and give it as --backbone, or name another."
            )
        swin, data = "swin" in given["backbone"], str(given.get("data", "")).lower()
        cifar = data.startswith(("cifar", "fc100"))
        if data.startswith("tiered"):
            one_shot, five_shot = (9, 49) if swin else (9, 9)
        else:
            one_shot, five_shot = 1, 49 if swin else 25 if cifar else 196
        return {
            "variant": "literal",
            "norm": "rw" if swin else "sym",
            "top_l": one_shot if given.get("shot", 1) == 1 else five_shot,
            "image_size": 84 if cifar and not swin else 224,
            "finetune": True,
            "epochs": 30,
            "train_episodes": 200,
            "train_queries": None,
            "batch_episodes": 1,
            "schedule": "cosine",
            "lr": given.get("backbone_lr") or 1e-5,  # the GCN shares the backbone's (Sec. 4.1)
            "text_lr": 5e-4,
            "backbone_lr": 1e-5,
            "weight_decay": 0.05,
            "cosine_period": 600,
            "patience": 0,
            "val_episodes": 600,
            "episodes": 1000,
        }


@register_method("patsiml", PatSiMLOptions)
class PatSiML(Method):
    """The paper's five steps, or with contrast edges a `PatchGraph` and the paper's step 4.

    On a graph without ``text``, step 4 is left out.
    """

    def __init__(self, options: PatSiMLOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        self.embed_patches: Any = Standardize(channels) if options.whiten else Identity()
        self.embed_text: Any = Standardize(text_channels) if options.centre_text else Identity()
        self.patch_graph = None
        if options.edges == "contrast":
            self.patch_graph = PatchGraph(options, channels)
        else:
            self._add_complete_graph(options, channels)
        self.interaction = None
        if options.text != "none":
            self.interaction = ChannelInteraction(
                channels, text_channels, centred=bool(options.centre_text)
            )

    def _add_complete_graph(self, options: PatSiMLOptions, channels: int) -> None:
        self.embed_globals: Any = Whitening(channels, shrinkage=2) if options.whiten else Identity()
        steps = range(options.steps)
        self.convs: Any = ModuleList(ClassConv(channels, norm=options.norm) for _ in steps)
        self.conv_gains = ModuleList(Gain() for _ in steps if options.residual)
        for weight in self.convs.parameters() if options.residual else ():
            weight.detach().mul_(0.05)  # the support starts in the queries' space
        literal = options.variant == "literal"
        self.matching = PatchMatching(options.top_l or 1, reduce="sum" if literal else "mean")
        self.patch_scale, self.prototype_scale = Gain(10), Gain(10)

    @property
    def prepares(self) -> bool:
        return self.options.whiten or (self.options.centre_text and self.interaction is not None)

    def prepare(self, classes: Classes) -> None:
        if self.options.whiten:
            self.embed_patches.fit(c.tokens(c.patch_types[0]) for c in classes())
            if self.patch_graph:
                self.patch_graph.prepare(classes)
            else:
                self.embed_globals.fit(c.tokens(NodeType.SUPPORT_GLOBAL) for c in classes())
        if self.options.centre_text and self.interaction is not None:
            self.embed_text.fit(c.text for c in classes())

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self.interaction is None or self.options.text_lr is None:
            return super().parameter_groups()
        rest = [p for name, p in self.named_parameters() if not name.startswith("interaction.")]
        text = list(self.interaction.parameters())
        return [{"params": rest}, {"params": text, "lr": self.options.text_lr}]

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        if not self.options.needs().patches:
            return graph
        others = RivalEdges() if self.patch_graph else QueryEdges()
        return others(ClassMaskedCosine(self.options.adjacency)(graph))

    def patch_weights(self, graph: EpisodeGraph) -> Tensor:
        """Tells which support patches the queries are matched with.

        Args:
            graph: An episode or a batch. Only its support is read.

        Returns:
            A weight for each support patch, image by image, ``[support patches]``. An image's sum
            to 1. With complete edges or without steps, they are all the same.
        """
        if self.patch_graph and self.patch_graph.reads_patches:
            return torch.cat([found.weights for found, _ in self.patch_graph.findings(graph)])
        counts = patch_counts(graph, Role.SUPPORT)
        return 1 / counts.repeat_interleave(counts).to(graph.x)

    def support_tokens(self, graph: EpisodeGraph) -> Tensor:
        """Returns the support patches after the graph, in the space of ``embed_patches``.

        With contrast edges, each has become its class's weighted mean patch.
        """
        if not self.patch_graph:
            return self._convolve(graph, graph.mask(graph.patch_types[0]))[1]
        x = self.embed_patches(graph.tokens(graph.patch_types[0]))
        node_class = graph.node_class[graph.mask(graph.patch_types[0])]
        sums = scatter(self.patch_weights(graph)[:, None] * x, node_class)
        return (sums / graph.support_class.bincount()[:, None])[node_class]

    def scores(self, graph: EpisodeGraph) -> Tensor:
        if self.patch_graph:
            return apply_head(self.fit(graph), graph, patches=True)
        return self._scores(graph)[0]

    def fit(self, graph: EpisodeGraph) -> Head:
        if self.patch_graph:
            if self.interaction is None or "text" not in graph:
                return self.patch_graph.fit(graph)
            classes = torch.arange(len(graph.text), device=graph.x.device)
            return self.patch_graph.fit(graph, lambda x: self._with_names(x, classes, graph))
        patches, _, head = self._support(graph)
        if patches is None:
            assert head is not None
            return head
        layers: dict[str, Any] = {"factor": self.patch_scale, "embed": self.embed_patches}
        return MatchingHead(patches, graph, self.matching, plus=head, **layers)

    def loss(self, graph: EpisodeGraph) -> Tensor:
        scores, visual = (self.scores(graph), None) if self.patch_graph else self._scores(graph)
        loss = episode_cross_entropy(mask_absent(scores, graph), graph)
        if not self.options.visual_loss or self.options.match == "patches":
            return loss
        if self.patch_graph:
            nameless = apply_head(self.patch_graph.fit(graph), graph, patches=True)
        else:
            assert visual is not None
            nameless = apply_head(self._prototype_head(visual, graph), graph)
        second = episode_cross_entropy(mask_absent(nameless, graph), graph)
        return loss + self.options.visual_loss * second

    def _convolve(self, graph: EpisodeGraph, is_support: Tensor) -> tuple[Tensor, Tensor]:
        """The support patches before and after the GCN."""
        nodes, edges, edge_weight = graph.class_edges(
            is_support, cosine=self.options.adjacency == "cosine"
        )
        x = h = self.embed_patches(graph.x.index_select(0, nodes))
        adjacency = self.convs[0].normalized(edges) if self.convs else edges
        for step, conv in enumerate(self.convs):
            out = conv(h, adjacency, edge_weight).relu_()
            h = h + self.conv_gains[step](out) if self.options.residual else out
        if isinstance(edges, Tensor):  # listed edges may reach other nodes too
            return x[is_support[nodes]], h[is_support[nodes]]
        return x, h

    def _support(self, graph: EpisodeGraph) -> tuple[Tensor | None, Tensor | None, Head | None]:
        """The patches after step 4, the prototypes before it, and their head, if each counts."""
        is_support = graph.mask(graph.patch_types[0])
        node_class = select(graph.node_class, is_support)
        x, h = self._convolve(graph, is_support)
        patches = (
            None if self.options.match == "prototypes" else self._with_names(h, node_class, graph)
        )
        if self.options.match == "patches":
            return patches, None, None
        prototypes = self.embed_globals(graph.tokens(NodeType.PROTOTYPE))
        prototypes = prototypes + scatter(h - x, node_class, 0, len(prototypes), "mean")
        classes = torch.arange(len(prototypes), device=x.device)
        named = self._with_names(prototypes, classes, graph)
        return patches, prototypes, self._prototype_head(named, graph)

    def _scores(self, graph: EpisodeGraph) -> tuple[Tensor, Tensor | None]:
        """The scores, and the prototypes before step 4 if they count."""
        patches, prototypes, head = self._support(graph)
        scores = [apply_head(head, graph)] if head else []
        if patches is not None:
            query = self.embed_patches(graph.tokens(graph.patch_types[1]))
            matched = self.matching(patches, query, graph)
            if self.matching.reduce == "sum":  # only sets the scale that training starts from
                matched = matched / (query_patch_counts(graph)[:, None] * self.matching.top_l)
            scores.append(self.patch_scale(matched))
        return sum(scores[1:], scores[0]), prototypes

    def _with_names(self, h: Tensor, node_class: Tensor, graph: EpisodeGraph) -> Tensor:
        if self.interaction is None or "text" not in graph:
            return h
        return h + self.interaction(h, self.embed_text(graph.text), node_class)

    def _prototype_head(self, prototypes: Tensor, graph: EpisodeGraph) -> Head:
        prototypes, _ = by_episode(prototypes, graph.num_ways)
        return PrototypeHead(prototypes, factor=self.prototype_scale, embed=self.embed_globals)
