"""The model of PatSiML's tuned variant. docs/patsiml.md has its equations."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, ModuleDict, ModuleList
from torch.nn.functional import normalize, one_hot
from torch_geometric.utils import scatter

from pgfsl.graph import EpisodeGraph, NodeType, Role
from pgfsl.methods.base import Classes
from pgfsl.methods.class_patches import Findings, find, patch_head, supports
from pgfsl.methods.feature_sets import patch_counts
from pgfsl.methods.heads import Head, Layer, Sets
from pgfsl.methods.options import COUNTS, GLOBAL, PATCHES
from pgfsl.nn import Gain, ImageConv, PatchContrast, Whitening, by_episode
from pgfsl.nn.similarity import similarity
from pgfsl.ops.transfers import on_host

CENTRE = "centre"  # a view: an image's mean patch, weighted towards its centre

# Chosen on the validation classes of CIFAR-FS, miniImageNet, grocery and Omniglot, and on mosaics.
CENTRE_WIDTH = 0.2  # the deviation of the weights' Gaussian, in image sides
VIEW_WEIGHTS = {GLOBAL: 1.0, CENTRE: 0.5}
NAMES_EMPHASIS = 2.0  # added to the weight of a view with names, whose cosines differ less
FOREIGN = 0.5  # a mean cosine between centred classes at which the training classes count no more
GATE_SLOPE, GATE_START = 1.0, -1.0  # from the evidence for the patch match to its share's logit


class PatchGraph(torch.nn.Module):
    """Prototypes of two views, and a match with the support patches that tell the classes apart.

    Args:
        options: A ``PatSiMLOptions``.
        channels: The width of the tokens.
    """

    def __init__(self, options: Any, channels: int) -> None:
        super().__init__()
        self.options, self.reads_patches = options, options.match != "prototypes"
        views = [GLOBAL] * (options.match != "patches") + [CENTRE] * self.reads_patches
        self.whiten: Any = ModuleDict({view: Identity() for view in views})
        for view in views if options.whiten else ():
            named = view == views[0] and options.text != "none"  # names do the work of the stress
            self.whiten[view] = Whitening(channels, shrinkage=1 + named, stress=1 - named)
        cosine = options.adjacency == "cosine"
        self.contrast = PatchContrast(
            ImageConv(options.steps, norm=options.norm, cosine=cosine, residual=options.residual)
        )
        self.scale = Gain(10)

    def prepare(self, classes: Classes) -> None:
        """Solves each view's whitening on the training classes."""
        for view, whiten in self.whiten.items():
            whiten.fit(_support_view(graph, view) for graph in classes())

    def fit(self, graph: EpisodeGraph, with_names: Layer | None = None) -> "PatchGraphHead":
        """Returns the head of a batch. ``with_names`` adds the names to ``[classes, d]``."""
        prototypes: dict[str, Tensor] = {}
        for view, whiten in self.whiten.items():
            plain = _class_means(_support_view(graph, view), graph)
            trained = whiten(plain)
            if with_names and not prototypes:
                trained = with_names(trained)
            prototypes[view] = torch.stack(
                [by_episode(x, graph.num_ways)[0] for x in (plain, trained)]
            )
        findings = list(self.findings(graph)) if self.reads_patches else []
        familiarity = self._familiarity(graph)
        emphasis = 1 + NAMES_EMPHASIS * familiarity * (with_names is not None)
        return PatchGraphHead(self, prototypes, familiarity, emphasis, findings)

    def findings(self, graph: EpisodeGraph) -> Iterator[tuple[Findings, Tensor]]:
        """Yields what each episode's patch graph finds, and its share of the logits."""
        for support in supports(graph):
            found = find(self.contrast, support, self.options.top_l)
            held, ways, evidence = (
                found.held_out,
                len(found.class_patches),
                found.mean.new_zeros(()),
            )
            if len(held) and ways > 1:  # each held-out image is a query to the rest of the support
                pooled, y = support.pooled, support.y
                own = one_hot(y[held], ways)[..., None] * pooled[held, None]
                rest = scatter(pooled, y, 0, ways) - own
                by_global = similarity(pooled[held, None], rest, "cosine")[:, 0]
                lead = _margin(found.held_out_scores, y[held]) - _margin(by_global, y[held])
                evidence = lead.detach() * len(held) ** 0.5
            yield found, torch.sigmoid(GATE_START + GATE_SLOPE * evidence)

    def _familiarity(self, graph: EpisodeGraph) -> Tensor:
        """How far what was learned from the training classes applies, from 0 to 1, ``[episodes]``.

        Centred on the training images, different classes of the same domain are unrelated. Those
        of another domain all point one way.
        """
        view, whiten = next(iter(self.whiten.items()))
        if not self.options.whiten:
            return graph.x.new_ones(len(graph.num_ways))
        units = normalize(_support_view(graph, view).detach() - whiten.mean, dim=-1)
        means, _ = by_episode(_class_means(units, graph), graph.num_ways)
        pairs = (graph.num_ways * (graph.num_ways - 1)).clamp(min=1)
        between = (means.sum(1).square().sum(1) - means.square().sum((1, 2))) / pairs
        return (1 - between / FOREIGN).clamp(0, 1)


class PatchGraphHead(Head):
    """Scores queries against what `PatchGraph` made of the support.

    Attributes:
        facts: For one episode, outside training, its ``familiarity`` and the ``patch_share`` of
            the logits.
    """

    familiarity: Tensor
    emphasis: Tensor
    share: Tensor

    def __init__(
        self,
        model: PatchGraph,
        prototypes: Sets,
        familiarity: Tensor,
        emphasis: Tensor,
        findings: list[tuple[Findings, Tensor]],
    ) -> None:
        super().__init__()
        self.views, self.gain = [*model.whiten], model.scale
        self.whiten = ModuleList(model.whiten.values())  # torch.export fails on the key "global"
        for view, x in prototypes.items():
            self.register_buffer(f"x_{view}", x)
        self.register_buffer("familiarity", familiarity[:, None, None])
        self.register_buffer("emphasis", emphasis[:, None, None])
        self.patches = (
            patch_head([f for f, _ in findings], model.options.top_l) if findings else None
        )
        if findings:
            self.register_buffer("share", torch.stack([s for _, s in findings])[:, None, None])
        if len(familiarity) == 1 and not (model.training and torch.is_grad_enabled()):
            self.facts["familiarity"] = float(familiarity)
            self.facts["patch_share"] = float(findings[0][1]) if findings else 0.0

    def logits(self, query: Sets) -> Tensor:
        views = {GLOBAL: query[GLOBAL]}
        if self.patches:
            x, counts = self.patches.tokens(query)
            views[CENTRE] = centre_mean(x, counts)
        scores: Any = 0
        for i, (view, whiten) in enumerate(zip(self.views, self.whiten, strict=True)):
            plain, trained = self.get_buffer(f"x_{view}")
            weight = VIEW_WEIGHTS[view] * (1 if i else self.emphasis)
            scores = scores + weight * torch.lerp(
                similarity(views[view], plain, "cosine"),
                similarity(whiten(views[view]), trained, "cosine"),
                self.familiarity,
            )
        if self.patches:
            scores = torch.lerp(
                scores, self.patches.logits({PATCHES: x, COUNTS: counts}), self.share
            )
        return self.gain(scores / self.emphasis)


def centre_mean(x: Tensor, counts: Tensor) -> Tensor:
    """Averages the first ``counts`` ``[...]`` of the patches ``[..., patches, d]``.

    Those that fill a square are weighted towards its centre, where photographs have their subject.
    """
    place, counts = torch.arange(x.size(-2), device=x.device), counts[..., None].clamp(min=1)
    side = counts.sqrt().round().long()
    offsets = (torch.stack([place // side, place % side]).to(x) + 0.5) / side - 0.5
    logits = -offsets.square().sum(0) / (2 * CENTRE_WIDTH**2) * (side**2 == counts)
    return (logits.masked_fill(place >= counts, -torch.inf).softmax(-1)[..., None, :] @ x)[
        ..., 0, :
    ]


def _support_view(graph: EpisodeGraph, view: str) -> Tensor:
    if view == GLOBAL:
        return graph.tokens(NodeType.SUPPORT_GLOBAL)
    counts = patch_counts(graph, Role.SUPPORT)
    return centre_mean(by_episode(graph.tokens(graph.patch_types[0]), counts)[0], counts)


def _class_means(support: Tensor, graph: EpisodeGraph) -> Tensor:
    return scatter(support, graph.support_class, 0, int(on_host(graph.num_ways).sum()), "mean")


def _margin(scores: Tensor, y: Tensor) -> Tensor:
    """How far the true class lies above the mean class, in deviations of ``[images, ways]``."""
    scores = scores - scores.mean(1, keepdim=True)
    return scores.gather(1, y[:, None]).mean() / scores.square().mean().sqrt().clamp(min=1e-6)
