"""PrototypeFormer. docs/prototypeformer.md has its equations, and the choices they leave open."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import ModuleList, Parameter
from torch.nn.functional import normalize
from torch_geometric.utils import scatter

from pgfsl.graph import ClassCliques, EpisodeGraph, LeaveOneOut, NodeType
from pgfsl.methods import Method, PrototypeHead, register_method
from pgfsl.methods.base import Classes, apply_head
from pgfsl.methods.options import CLIP_B32, VARIANT_HELP, MethodOptions, References, Settings
from pgfsl.nn import (
    ClassTransformerLayer,
    Gain,
    Whitening,
    by_episode,
    episode_cross_entropy,
    mask_absent,
    prototype_contrastive_loss,
)
from pgfsl.ops.transfers import nonzero, on_host, select, upload, via_host
from pgfsl.options import option

MAX_COPIES = 4096  # per class, in its leave-one-out subsets: all of them up to 64 shots


@dataclass(frozen=True)
class PrototypeFormerOptions(MethodOptions):
    """PrototypeFormer: attention over each class's CLIP embeddings gives its prototype."""

    variant: Literal["tuned", "literal"] = option("tuned", VARIANT_HELP)
    depth: int = option(2, "Transformer layers.", minimum=1, maximum=64)
    heads: int = option(8, "Attention heads.", minimum=1)
    hidden_channels: int = option(2048, "Feed-forward width.", minimum=1, maximum=65536)
    dropout: float = option(0.0, "Dropout in the layers.", minimum=0, maximum=0.9)
    contrastive: bool = option(True, "Add the prototype contrastive loss.")
    prototype: Literal["support", "subsets"] = option(
        "support", "From the whole support (Eq. 2), or the mean sub-prototype (Algorithm 1)."
    )
    distance: Literal["squared_l2", "l2"] = option("squared_l2", "For logits and for the loss.")
    stress: float = option(
        1.0, "If tuned: weight on class directions; 0.5 past one shot.", minimum=0
    )

    def references(self) -> References:
        return {"prototypes, L2": ("protonet", {"metric": "l2"})}

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        recipe = {"batch_episodes": 10, "train_episodes": 500, "lr": 1e-4}
        return recipe | {"backbone": CLIP_B32, "stress": 1.0 if given.get("shot", 1) == 1 else 0.5}

    @classmethod
    def paper(cls, given: Settings) -> dict[str, Any]:
        return {
            "variant": "literal",
            "backbone": "ViT-L-14-quickgelu:openai",
            "epochs": 100,
            "train_episodes": 500,
            "batch_episodes": 10,
            "lr": 1e-4,
            "weight_decay": 0.0,
            "schedule": "constant",
            "patience": 0,
            "episodes": 2000,
        }


@register_method("prototypeformer", PrototypeFormerOptions)
class PrototypeFormer(Method):
    """The tuned variant works on whitened unit vectors, and the layers correct the class mean."""

    def __init__(self, options: PrototypeFormerOptions, channels: int, text_channels: int) -> None:
        super().__init__(options, channels, text_channels)
        shape = {key: getattr(options, key) for key in ("heads", "hidden_channels", "dropout")}
        self.layers = ModuleList(
            ClassTransformerLayer(channels, **shape) for _ in range(options.depth)
        )
        self.tuned = options.variant == "tuned"
        if self.tuned:
            self.whiten = Whitening(channels, stress=options.stress)
            self.gain = Parameter(torch.full((channels,), 0.3))
            self.scale = Gain(5)

    @property
    def prepares(self) -> bool:
        return self.tuned

    def prepare(self, classes: Classes) -> None:
        self.whiten.fit(c.tokens(NodeType.SUPPORT_GLOBAL) for c in classes())

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        return ClassCliques()(graph)

    def fit(self, graph: EpisodeGraph) -> PrototypeHead:
        return self._head(self.prototypes(graph), graph)

    def loss(self, graph: EpisodeGraph) -> Tensor:
        if not self.options.contrastive:
            return super().loss(graph)
        prototypes, parts, part_class = self._with_subsets(graph)
        logits = mask_absent(apply_head(self._head(prototypes, graph), graph), graph)
        return episode_cross_entropy(logits, graph) + prototype_contrastive_loss(
            parts, part_class, graph.num_ways, squared=self.options.distance == "squared_l2"
        )

    def prototypes(self, graph: EpisodeGraph) -> Tensor:
        """The learned prototypes ``[classes, d]``, in the space of :meth:`embed`."""
        if self.options.prototype == "subsets":
            return self._with_subsets(graph)[0]
        return _of_whole_classes(self._extract(graph), graph)

    def embed(self, x: Tensor) -> Tensor:
        """Global tokens in the space where queries meet prototypes."""
        return self.whiten(x) if self.tuned else x

    def _with_subsets(self, graph: EpisodeGraph) -> tuple[Tensor, Tensor, Tensor]:
        """The prototypes, the sub-prototypes and their classes. One shot is its own subset."""
        given = bool(on_host(graph.left_out).any())  # then its copies may have been edited
        graph = graph if given else LeaveOneOut(MAX_COPIES)(graph)
        out = self._extract(graph, exact_copies=not given)
        host = graph.host
        is_part = upload(host.left_out | (host.class_id.bincount() == 1)[host.class_id], out.device)
        parts, part_class = select(out, is_part), select(graph.class_id, is_part)
        if self.options.prototype == "subsets":
            return (
                scatter(parts, part_class, 0, int(host.num_ways.sum()), "mean"),
                parts,
                part_class,
            )
        return _of_whole_classes(out, graph), parts, part_class

    def _extract(self, graph: EpisodeGraph, exact_copies: bool = False) -> Tensor:
        """The output at the prototype token of every subgraph (Eq. 2), ``[subgraphs, d]``."""
        host, device = graph.host, graph.x.device
        is_token = host.mask(NodeType.PROTOTYPE, copies=True)
        members = is_token | host.mask(NodeType.SUPPORT_GLOBAL, copies=True)
        nodes, edges, edge_weight = graph.class_edges(upload(members, device))
        nodes = on_host(nodes)
        tokens, origin = nonzero(is_token[nodes]), torch.arange(len(nodes))
        if exact_copies:  # of one image, which need one projection between them
            key = torch.where(is_token, -1 - host.subgraph_id, host.image_id)[nodes]
            distinct, origin = key.unique(return_inverse=True)
            nodes = distinct.scatter_(0, origin, nodes)
        nodes, tokens, origin = (upload(index, device) for index in (nodes, tokens, origin))
        x = self.embed(graph.x.index_select(0, nodes))
        means = x[origin[tokens]]
        for i, layer in enumerate(self.layers, 1):
            targets = tokens if i == len(self.layers) else None
            x = layer(x, edges, edge_weight, origin=origin if i == 1 else None, targets=targets)
        return means + self.gain * x if self.tuned else x

    def _head(self, prototypes: Tensor, graph: EpisodeGraph) -> PrototypeHead:
        prototypes, distance = by_episode(prototypes, graph.num_ways)[0], self.options.distance
        if not self.tuned:
            return PrototypeHead(prototypes, distance)
        prototypes = normalize(prototypes, dim=-1)
        return PrototypeHead(prototypes, distance, factor=self.scale, embed=self._unit)

    def _unit(self, x: Tensor) -> Tensor:
        return normalize(self.embed(x), dim=-1)


def _of_whole_classes(subgraphs: Tensor, graph: EpisodeGraph) -> Tensor:
    return select(subgraphs, via_host(torch.logical_not, graph.left_out))
