"""The model of PatSiML's tuned variant. docs/patsiml.md has its equations."""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Identity, ModuleDict, ModuleList
from torch.nn.functional import normalize, one_hot
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.utils import cumsum, scatter

from pgfsl.graph import EdgeType, EpisodeGraph, NodeType, Role
from pgfsl.methods.base import Classes
from pgfsl.methods.feature_sets import padded
from pgfsl.methods.heads import Head, Layer, Sets
from pgfsl.methods.options import GLOBAL, PATCHES
from pgfsl.nn import Gain, ImageConv, PatchContrast, Whitening, by_episode
from pgfsl.nn.similarity import similarity
from pgfsl.ops.transfers import on_host, select, upload, via_host

COUNTS = "patch_counts"  # a query set: each image's real patches, where ``PATCHES`` is padded
CENTRE = "centre"  # a view: an image's mean patch, weighted towards its centre

# Chosen on the validation classes of CIFAR-FS, miniImageNet, grocery and Omniglot, and on mosaics.
CENTRE_WIDTH = 0.2  # the deviation of the weights' Gaussian, in image sides
VIEW_WEIGHTS = {GLOBAL: 1.0, CENTRE: 0.5}
NAMES_EMPHASIS = 2.0  # added to the weight of a view with names, whose cosines differ less
FOREIGN = 0.5  # a mean cosine between centred classes at which the training classes count no more
RIDGE = 0.5  # added to the support patches' covariance, whose mean variance is 1
TOP_SHARE = 0.2  # of a query's patches, whose cosines are averaged
GATE_SLOPE, GATE_START = 1.0, -1.0  # from the evidence for the patch match to its share's logit
MAX_HELD_OUT = 32  # support images that give that evidence


class Findings(NamedTuple):
    """What the graph finds in one episode's support.

    Attributes:
        weights: Of the support patches, summing to 1 in each image, ``[patches]``.
        mean: The mean support patch, on which all patches are centred, ``[d]``.
        class_patches: What query patches are compared with: each class's weighted mean patch,
            decorrelated, ``[ways, d]``.
        share: Of the patch match in the logits, from 0 to 1.
    """

    weights: Tensor
    mean: Tensor
    class_patches: Tensor
    share: Tensor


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

    def findings(self, graph: EpisodeGraph) -> Iterator[Findings]:
        """Passes messages among the support patches, episode by episode."""
        host = graph.host
        is_patch, counts = graph.mask(graph.patch_types[0]), patch_counts(host, Role.SUPPORT)
        row = (is_patch.cumsum(0) - 1).masked_fill(~is_patch, -1)
        listed = [
            row[graph.edges(kind)[0]] if graph.lists(kind) else None
            for kind in (EdgeType.CLASS, EdgeType.RIVAL)
        ]
        tokens, pooled = graph.tokens(graph.patch_types[0]), graph.tokens(NodeType.SUPPORT_GLOBAL)
        first_image = cumsum(host.num_support)
        images, patches = first_image.tolist(), cumsum(counts)[first_image].tolist()
        for i in range(len(graph.num_ways)):
            own, start, end = slice(images[i], images[i + 1]), patches[i], patches[i + 1]
            edges = [
                None if e is None else e[:, ((start <= e) & (e < end)).all(0)] - start
                for e in listed
            ]
            sizes, y = (upload(x[own], tokens.device) for x in (counts, host.support_y))
            yield self._find(tokens[start:end], sizes, pooled[own], y, edges)

    def _find(
        self, tokens: Tensor, counts: Tensor, pooled: Tensor, y: Tensor, edges: list[Tensor | None]
    ) -> Findings:
        mean, ways = tokens.mean(0), int(on_host(y).max()) + 1
        x, mask = by_episode(normalize(tokens - mean, dim=-1), counts)
        nearness = similarity(pooled, pooled, "cosine")
        held = _held_out(y, nearness)
        weights = self.contrast(x, mask, y, nearness, held, *edges)
        means = scatter(weights.mT @ x, y, 0, ways, "sum").transpose(0, 1)
        class_patches = _decorrelated(means, select(x, mask))

        evidence = x.new_zeros(())
        if len(held) and ways > 1:  # each held-out image is a query to the rest of the support
            cosines = similarity(x[held], class_patches[1:], "cosine")
            by_patches = top_mean(cosines, counts[held], self.options.top_l)
            own = one_hot(y[held], ways)[..., None] * pooled[held, None]
            rest = scatter(pooled, y, 0, ways) - own
            by_global = similarity(pooled[held, None], rest, "cosine")[:, 0]
            lead = _margin(by_patches, y[held]) - _margin(by_global, y[held])
            evidence = lead.detach() * len(held) ** 0.5
        share = torch.sigmoid(GATE_START + GATE_SLOPE * evidence)
        return Findings(select(weights[..., 0], mask), mean, class_patches[0], share)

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
    mean: Tensor
    class_patches: Tensor
    share: Tensor

    def __init__(
        self,
        model: PatchGraph,
        prototypes: Sets,
        familiarity: Tensor,
        emphasis: Tensor,
        findings: list[Findings],
    ) -> None:
        super().__init__()
        self.views, self.gain, self.top_l = [*model.whiten], model.scale, model.options.top_l
        self.whiten = ModuleList(model.whiten.values())  # torch.export fails on the key "global"
        for view, x in prototypes.items():
            self.register_buffer(f"x_{view}", x)
        self.register_buffer("familiarity", familiarity[:, None, None])
        self.register_buffer("emphasis", emphasis[:, None, None])
        if findings:
            _, means, classes, shares = zip(*findings, strict=True)
            self.register_buffer("mean", torch.stack(means)[:, None, None])
            self.register_buffer("class_patches", pad_sequence(list(classes), batch_first=True))
            self.register_buffer("share", torch.stack(shares)[:, None, None])
        if len(familiarity) == 1 and not (model.training and torch.is_grad_enabled()):
            self.facts["familiarity"] = float(familiarity)
            self.facts["patch_share"] = float(findings[0].share) if findings else 0.0

    def logits(self, query: Sets) -> Tensor:
        views = {GLOBAL: query[GLOBAL]}
        if CENTRE in self.views:
            x = (query[PATCHES] if PATCHES in query else query[GLOBAL][:, :, None]).to(self.mean)
            counts = query.get(COUNTS, torch.full(x.shape[:2], x.size(2), device=x.device))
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
        if CENTRE in self.views:
            matched = top_mean(self.patch_cosines(x), counts, self.top_l)
            scores = torch.lerp(scores, matched, self.share)
        return self.gain(scores / self.emphasis)

    def patch_cosines(self, patches: Tensor) -> Tensor:
        """Compares query patches with each class's weighted mean patch.

        Args:
            patches: ``[episodes, queries, patches, d]``.

        Returns:
            ``[episodes, queries, patches, ways]``. A query's highest make up its patch match.
        """
        cosines = similarity((patches - self.mean).flatten(1, 2), self.class_patches, "cosine")
        return cosines.unflatten(1, patches.shape[1:3])


def query_logits(head: Head, graph: EpisodeGraph) -> Tensor:
    """Returns a `PatchGraphHead`'s logits for the graph's queries, ``[queries, most ways]``."""
    counts = patch_counts(graph, Role.QUERY)
    sets = {GLOBAL: graph.tokens(NodeType.QUERY_GLOBAL), COUNTS: counts}
    sets[PATCHES] = by_episode(graph.tokens(graph.patch_types[1]), counts)[0]
    return select(head(padded(sets, graph.num_queries)), by_episode(counts, graph.num_queries)[1])


def patch_counts(graph: EpisodeGraph, role: Role) -> Tensor:
    """Returns the patches of each image of one role. Without any, its global token stands in."""
    host = graph.host
    counts = host.patch_counts[host.image_role == role].clamp(min=1)
    return upload(counts, graph.patch_counts.device)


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


def top_mean(cosines: Tensor, counts: Tensor, top_l: int | None) -> Tensor:
    """Averages the highest of ``[..., patches, ways]`` among the first ``counts`` ``[...]``.

    Those are ``top_l`` patches, or by default a fifth.
    """
    counts = counts[..., None, None].clamp(min=1)
    taken = counts.clamp(max=top_l) if top_l else (TOP_SHARE * counts).round().long().clamp(min=1)
    place = torch.arange(cosines.size(-2), device=cosines.device)[:, None]
    most = min(top_l or ceil(TOP_SHARE * len(place)), len(place))
    best = cosines.masked_fill(place >= counts, -1).topk(most, -2).values
    return (best * (place[: best.size(-2)] < taken) / taken).sum(-2)


def _support_view(graph: EpisodeGraph, view: str) -> Tensor:
    if view == GLOBAL:
        return graph.tokens(NodeType.SUPPORT_GLOBAL)
    counts = patch_counts(graph, Role.SUPPORT)
    return centre_mean(by_episode(graph.tokens(graph.patch_types[0]), counts)[0], counts)


def _class_means(support: Tensor, graph: EpisodeGraph) -> Tensor:
    return scatter(support, graph.support_class, 0, int(on_host(graph.num_ways).sum()), "mean")


def _decorrelated(means: Tensor, units: Tensor) -> Tensor:
    """Shrinks, in ``means`` ``[..., d]``, the directions that all the unit patches have much of."""
    count, channels = units.shape
    eye = torch.eye(channels, dtype=units.dtype, device=units.device)
    covariance = torch.addmm(eye, units.T, units, beta=RIDGE, alpha=channels / count)
    solved = torch.cholesky_solve(means.flatten(0, -2).T, torch.linalg.cholesky_ex(covariance).L)
    return solved.T.reshape(means.shape)


def _held_out(y: Tensor, nearness: Tensor) -> Tensor:
    """Images that have a classmate. Of many, a choice that does not depend on their order."""
    rows = via_host(lambda y: (y.bincount()[y] > 1).nonzero().view(-1), y)
    step = max(1, -(-len(rows) // MAX_HELD_OUT))
    return rows[nearness[rows].mean(1).argsort()[::step]]


def _margin(scores: Tensor, y: Tensor) -> Tensor:
    """How far the true class lies above the mean class, in deviations of ``[images, ways]``."""
    scores = scores - scores.mean(1, keepdim=True)
    return scores.gather(1, y[:, None]).mean() / scores.square().mean().sqrt().clamp(min=1e-6)
