"""Heads: what a method has made of a support, as a module from query features to logits.

They hold tensors and layers but no graph, and this module imports no PyG.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl.errors import InputError
from pgfsl.graph.schema import NodeType
from pgfsl.methods.options import CLIP, CONCEPTS, COUNTS, GLOBAL, LAYERS, PATCHES
from pgfsl.nn.similarity import Metric, similarity, top_mean
from pgfsl.ops.top_l import top_l_sum

if TYPE_CHECKING:
    from pgfsl.graph import EpisodeGraph
    from pgfsl.nn import PatchMatching

Sets = Mapping[str, Tensor]  # feature sets by name, each with a row per image
Layer = Callable[[Tensor], Tensor]
SHORTLIST = 10  # classes whose patches a query is matched with
COSINES_AT_ONCE = 1 << 23  # of patches with classes


class Head(torch.nn.Module):
    """Maps the feature sets of queries to logits. Subclasses define `logits`.

    Attributes:
        scale: A factor on the logits.
        facts: Numbers that the fit found and a user may care for, such as ``name_trust``.

    Shapes:
        Sets of ``[episodes, queries, ...]`` give ``[episodes, queries, most ways]``. The head of
        one episode also takes ``[queries, ...]``, and then gives ``[queries, ways]``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = 1.0
        self.facts: dict[str, float] = {}

    def forward(self, query: Sets) -> Tensor:
        if query[GLOBAL].dim() == 2:
            return self({name: x[None] for name, x in query.items()})[0]
        return self.logits(query) if self.scale == 1 else self.scale * self.logits(query)

    def logits(self, query: Sets) -> Tensor:
        """Scores the queries.

        Args:
            query: Feature sets by name, each ``[episodes, queries, ...]``.

        Returns:
            ``[episodes, queries, most ways]``.
        """
        raise NotImplementedError


class PatchHead(Head):
    """The mean cosine of a query's best patches with one patch per class, times a gain.

    Args:
        mean: On which the queries' patches are centred, ``[episodes, d]``.
        class_patches: ``[episodes, ways, d]``.
        gain: ``[episodes]``; by default 1.
        top_l: How many patches count; by default a fifth.
    """

    mean: Tensor
    class_patches: Tensor
    gain: Tensor

    def __init__(
        self,
        mean: Tensor,
        class_patches: Tensor,
        gain: Tensor | None = None,
        top_l: int | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("class_patches", class_patches)
        self.register_buffer("gain", mean.new_ones(len(mean)) if gain is None else gain)
        self.top_l = top_l

    def tokens(self, query: Sets) -> tuple[Tensor, Tensor]:
        """Returns the queries' patches and their counts. Global tokens stand in for none."""
        x = (query[PATCHES] if PATCHES in query else query[GLOBAL][:, :, None]).to(self.mean)
        return x, query.get(COUNTS, torch.full(x.shape[:2], x.size(2), device=x.device))

    def cosines(self, patches: Tensor) -> Tensor:
        """Maps ``[episodes, queries, patches, d]`` to ``[episodes, queries, patches, ways]``."""
        centred = (patches - self.mean[:, None, None]).flatten(1, 2)
        return similarity(centred, self.class_patches, "cosine").unflatten(1, patches.shape[1:3])

    def logits(self, query: Sets) -> Tensor:
        parts: Any = [self.tokens(query)]
        if not torch.compiler.is_exporting():  # where the number of queries is unknown
            size = max(1, COSINES_AT_ONCE // (parts[0][0].size(2) * self.class_patches.size(1)))
            parts = zip(*(x.split(size, 1) for x in parts[0]), strict=True)
        scores = [top_mean(self.cosines(x), counts, self.top_l) for x, counts in parts]
        return self.gain[:, None, None] * torch.cat(scores, 1)


class LinearHead(Head):
    """Logits that are linear in each feature set's unit vectors, with or without a patch score.

    Args:
        weights: By feature set, ``[episodes, d, ways]``. A set of several vectors per image, such
            as the middle layers, has them end to end.
        bias: ``[episodes, 1, ways]``.
        patches: A head whose logits are added.
    """

    bias: Tensor

    def __init__(self, weights: Sets, bias: Tensor, patches: PatchHead | None = None) -> None:
        super().__init__()
        self.weights, self.patches = torch.nn.Module(), patches
        for name, weight in weights.items():
            self.weights.register_buffer(f"x_{name}", weight)
        self.register_buffer("bias", bias)

    @property
    def weights_by_set(self) -> Sets:
        """The weights that it was given."""
        return {key.removeprefix("x_"): weight for key, weight in self.weights.named_buffers()}

    def logits(self, query: Sets) -> Tensor:
        weights = self.weights_by_set.items()
        start = self.bias + self.patches.logits(query) if self.patches else self.bias
        return sum((normalize(query[k], dim=-1).flatten(2) @ w for k, w in weights), start)

    def episode(self, i: int, ways: int) -> Self:
        """Takes one episode out of a batch's head.

        Args:
            i: Its position in the batch.
            ways: Its number of classes.

        Returns:
            Its own head.
        """
        own, patches = slice(i, i + 1), self.patches
        if patches:
            patches = PatchHead(
                patches.mean[own], patches.class_patches[own, :ways], patches.gain[own]
            )
        weights = {name: w[own, :, :ways] for name, w in self.weights_by_set.items()}
        head = type(self)(weights, self.bias[own, :, :ways], patches)
        head.scale = self.scale
        return head

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the tensors, with the scale and the facts among them."""
        numbers = {f"facts.{name}": value for name, value in self.facts.items()}
        numbers["scale"] = self.scale
        tensors = {k: torch.tensor(v, dtype=torch.float64) for k, v in numbers.items()}
        return {**super().state_dict(*args, **kwargs), **tensors}

    @classmethod
    def from_state_dict(cls, state: Sets) -> Self:
        """Rebuilds a head.

        Args:
            state: What `state_dict` gave.

        Returns:
            An equal head.
        """

        def under(prefix: str) -> Sets:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        patches: Any = under("patches.")
        head = cls(under("weights.x_"), state["bias"], PatchHead(**patches) if patches else None)
        head.scale = float(state["scale"])
        head.facts = {name: float(value) for name, value in under("facts.").items()}
        return head


class PrototypeHead(Head):
    """Scores a query by its similarity to one vector per class.

    Args:
        prototypes: ``[episodes, ways, d]``.
        metric: ``"cosine"``, or the negated ``"l2"`` or ``"squared_l2"`` distance.
        factor: A number, or a layer such as `pgfsl.nn.Gain`, that turns similarities into logits.
        embed: Takes queries into the prototypes' space; by default they are in it.
        features: The feature set that it reads; by default the global tokens.
    """

    prototypes: Tensor

    def __init__(
        self,
        prototypes: Tensor,
        metric: Metric = "cosine",
        *,
        factor: float | Layer = 1.0,
        embed: Layer | None = None,
        features: str | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)
        self.metric, self.factor, self.embed, self.features = metric, factor, embed, features

    def logits(self, query: Sets) -> Tensor:
        x = query[self.features or GLOBAL]
        scores = similarity(self.embed(x) if self.embed else x, self.prototypes, self.metric)
        return _times(self.factor, scores)


class MatchingHead(Head):
    """The mean cosine of a query's patches with their best matches in each class, for one episode.

    Matching costs time for every class. So a query meets only those on its `shortlist`, and the
    others get ``-inf``.

    Args:
        patches: The tokens of the support's patch nodes, ``[patches, d]``.
        graph: The episode, of which the head keeps only labels and prototypes.
        matching: The layer whose scores it reproduces. Sums are divided by the query's patches
            and by ``top_l``.
        factor: A number or a layer that turns the mean cosines into logits.
        embed: Takes query patches into the support's space; by default they are in it.
        plus: A head whose logits are added.
    """

    patches: Tensor
    prototypes: Tensor

    def __init__(
        self,
        patches: Tensor,
        graph: "EpisodeGraph",
        matching: "PatchMatching",
        *,
        factor: float | Layer,
        embed: Layer | None = None,
        plus: Head | None = None,
    ) -> None:
        super().__init__()
        if len(graph.num_ways) > 1:
            raise InputError("A head that matches patches is fitted on one episode, not a batch.")
        classes = graph.node_class[graph.mask(graph.patch_types[0])]
        self.register_buffer("patches", normalize(patches[classes.argsort(stable=True)], dim=-1))
        self.register_buffer("prototypes", graph.tokens(NodeType.PROTOTYPE).clone())
        self.sizes = classes.bincount().tolist()
        self.top_l, self.reduce = matching.top_l, matching.reduce
        self.factor, self.embed, self.plus = factor, embed, plus

    def logits(self, query: Sets) -> Tensor:
        (x,) = query[PATCHES] if PATCHES in query else query[GLOBAL][:, :, None]
        x = x.to(self.patches.dtype)
        x = normalize(self.embed(x) if self.embed else x, dim=-1)
        listed = shortlist(query[GLOBAL][0], self.prototypes)
        classes = self.patches.split(self.sizes)
        if torch.compiler.is_exporting():  # where no shape may depend on the data
            means = torch.stack([self._mean_match(x, patches) for patches in classes], 1)
        else:
            means = x.new_zeros(listed.shape)
            for label, patches in enumerate(classes):
                if len(rows := listed[:, label].nonzero().view(-1)):
                    means[rows, label] = self._mean_match(x[rows], patches)
        logits = _times(self.factor, means)[None] + (self.plus(query) if self.plus else 0)
        return logits.masked_fill(~listed, -torch.inf)

    def _mean_match(self, x: Tensor, patches: Tensor) -> Tensor:
        sums = top_l_sum(x.flatten(0, 1)[None], patches[None, None], self.top_l)
        matches = min(self.top_l, len(patches)) if self.reduce == "mean" else self.top_l
        return sums.view(x.shape[:2]).mean(1) / matches


def _times(factor: float | Layer, scores: Tensor) -> Tensor:
    return factor(scores) if callable(factor) else factor * scores


def shortlist(query: Tensor, prototypes: Tensor) -> Tensor:
    """Returns a mask ``[queries, ways]`` of each query's ``SHORTLIST`` nearest prototypes."""
    cosines = similarity(query, prototypes, "cosine")
    nearest = cosines.topk(min(SHORTLIST, len(prototypes))).indices
    return torch.zeros_like(cosines, dtype=torch.bool).scatter_(1, nearest, True)


def views(sets: Mapping[str, Any]) -> list[str]:
    """Returns the sets of one vector per image. CLIP's concepts stand in for its tokens."""
    skipped = (PATCHES, COUNTS, CLIP) if CONCEPTS in sets else (PATCHES, COUNTS)
    return [name for name in sorted(sets) if name not in skipped and not name.endswith(LAYERS)]


def embed(sets: Sets) -> Tensor:
    """Returns a unit vector per image, so that a dot product is the mean of the views' cosines."""
    return normalize(torch.cat([normalize(sets[name], dim=-1) for name in views(sets)], -1), dim=-1)
