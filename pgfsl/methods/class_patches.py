"""Finding the support patches that tell classes apart, as PatSiML and fusion both do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.utils import cumsum, scatter, subgraph

from pgfsl.graph import EdgeType, EpisodeGraph, NodeType, Role
from pgfsl.methods.feature_sets import patch_counts
from pgfsl.methods.heads import PatchHead
from pgfsl.nn import PatchContrast, by_episode
from pgfsl.nn.similarity import similarity, top_mean
from pgfsl.ops.transfers import on_host, select, upload, via_host

RIDGE = 0.5  # added to the support patches' covariance, whose mean variance is 1
MAX_HELD_OUT = 32  # support images that are scored against the rest


class Support(NamedTuple):
    """One episode's support.

    Attributes:
        tokens: Its patches, image by image, ``[patches, d]``.
        counts: The patches of each image, ``[images]``.
        pooled: The global tokens, ``[images, d]``.
        y: The labels, ``[images]``.
        edges: The class edges and the rival edges among the patches, if the graph lists them.
    """

    tokens: Tensor
    counts: Tensor
    pooled: Tensor
    y: Tensor
    edges: Sequence[Tensor | None] = (None, None)

    def of_images(self, kept: Tensor) -> Self:
        """Returns the part of it that the mask ``kept`` ``[images]`` chooses."""
        own = kept.repeat_interleave(self.counts)
        edges = [e if e is None else subgraph(own, e, relabel_nodes=True)[0] for e in self.edges]
        images = self.counts[kept], self.pooled[kept], self.y[kept]
        return type(self)(self.tokens[own], *images, edges)


class Findings(NamedTuple):
    """What the patch graph finds in one support.

    Attributes:
        weights: Of the support patches, summing to 1 in each image, ``[patches]``.
        mean: The mean support patch, on which all patches are centred, ``[d]``.
        class_patches: What query patches are compared with: each class's weighted mean patch,
            decorrelated, ``[ways, d]``.
        held_out: Some of the images that have a classmate.
        held_out_scores: Their patch scores against the rest of the support, ``[held out, ways]``.
    """

    weights: Tensor
    mean: Tensor
    class_patches: Tensor
    held_out: Tensor
    held_out_scores: Tensor


def supports(graph: EpisodeGraph) -> Iterator[Support]:
    """Takes a batch apart."""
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
            None if e is None else e[:, ((start <= e) & (e < end)).all(0)] - start for e in listed
        ]
        sizes, y = (upload(x[own], tokens.device) for x in (counts, host.support_y))
        yield Support(tokens[start:end], sizes, pooled[own], y, edges)


def find(contrast: PatchContrast, support: Support, top_l: int | None = None) -> Findings:
    """Passes messages among a support's patches."""
    tokens, counts, pooled, y, edges = support
    mean, ways = tokens.mean(0), int(on_host(y).max()) + 1
    x, mask = by_episode(normalize(tokens - mean, dim=-1), counts)
    nearness = similarity(pooled, pooled, "cosine")
    held = _held_out(y, nearness)
    weights = contrast(x, mask, y, nearness, held, *edges)
    means = scatter(weights.mT @ x, y, 0, ways, "sum").transpose(0, 1)
    class_patches = _decorrelated(means, select(x, mask))
    scores = top_mean(similarity(x[held], class_patches[1:], "cosine"), counts[held], top_l)
    return Findings(select(weights[..., 0], mask), mean, class_patches[0], held, scores)


def patch_head(findings: Sequence[Findings], top_l: int | None = None) -> PatchHead:
    """Returns the head that matches queries with a batch's findings."""
    classes = pad_sequence([found.class_patches for found in findings], batch_first=True)
    return PatchHead(torch.stack([found.mean for found in findings]), classes, top_l=top_l)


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
