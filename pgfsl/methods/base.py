"""What every method is."""

from collections.abc import Callable, Iterable
from math import ceil
from typing import Any, Self

import torch
from torch import Tensor

from pgfsl.errors import InputError
from pgfsl.graph import EpisodeGraph, Role
from pgfsl.methods.episode_head import EpisodeHead, block_size
from pgfsl.methods.feature_sets import (
    Tables,
    count,
    deal,
    graph_of,
    padded,
    patch_sets,
    sets_of,
    take,
)
from pgfsl.methods.heads import Head, Sets
from pgfsl.methods.options import GLOBAL, References
from pgfsl.methods.registry import method_name
from pgfsl.nn import PatchMatching, by_episode, episode_cross_entropy, mask_absent
from pgfsl.ops.transfers import select

Classes = Callable[[], Iterable[EpisodeGraph]]
SCALE = 10.0  # on the cosines of a method that learns no scale; it matters only when fine-tuning


class NoEdgesError(InputError):
    """The method passes no messages, so it has no edges to list."""


class Method(torch.nn.Module):
    """A function from a batch of episode graphs to logits. Subclasses define `scores` or `fit`.

    It keeps nothing of an episode. Its parameters, if it has any, are trained on episodes.

    Args:
        options: An instance of the options that it was registered with.
        channels: The width of the tokens.
        text_channels: The width of the class names' embeddings.

    Attributes:
        transductive: Whether one query's answer may depend on the other queries.
        reads_unlabelled: Whether it makes use of unlabelled items.
        assumes_balance: Whether it takes the classes to have equally many queries.
        scale_prior: How far a classifier's calibration may move the logarithm of the logits' scale.

    Example:
        >>> @register_method("nearest-mean")
        ... class NearestMean(Method):
        ...     def fit(self, graph):
        ...         means, _ = by_episode(graph.tokens(NodeType.PROTOTYPE), graph.num_ways)
        ...         return PrototypeHead(means, "cosine", factor=10)
    """

    transductive = False
    reads_unlabelled = False
    assumes_balance = False
    scale_prior = 1.0

    def __init__(self, options: Any, channels: int, text_channels: int) -> None:
        super().__init__()
        self.options, self.channels, self.text_channels = options, channels, text_channels

    @property
    def has_head(self) -> bool:
        """Whether `fit` gives its logits. A subclass that replaces only `scores` has no head."""
        owners = [next(c for c in type(self).__mro__ if f in vars(c)) for f in ("fit", "scores")]
        return owners[0] is not Method and issubclass(*owners)

    def forward(self, graph: EpisodeGraph) -> Tensor:
        """Classifies the queries.

        Args:
            graph: An episode or a batch.

        Returns:
            Logits ``[all query images, most ways]``, with ``-inf`` for absent classes.
        """
        return mask_absent(self.scores(graph), graph)

    def scores(self, graph: EpisodeGraph) -> Tensor:
        """Computes the logits; by default with the head that `fit` gives.

        Args:
            graph: An episode or a batch. Its ``y`` must not be read.

        Returns:
            ``[all query images, most ways]``, with any finite value for absent classes.
        """
        return apply_head(self.fit(graph), graph)

    def fit(self, graph: EpisodeGraph) -> Head:
        """Does all the work that needs no query, once for any number of them.

        Args:
            graph: An episode or a batch, of which it reads the support and the unlabelled items.

        Returns:
            A head for those episodes.
        """
        raise NotImplementedError(f"{type(self).__name__} defines neither scores nor fit.")

    @torch.no_grad()
    def fit_features(
        self,
        support: Sets,
        y: Tensor,
        text: Tensor | None = None,
        unlabelled: Tables | None = None,
        scale: float = 1.0,
    ) -> Head:
        """Fits one support that comes as feature sets. Every method can.

        Args:
            support: ``"global"`` and any other sets, each ``[images, ...]``.
            y: Labels ``0..N-1``, ``[images]``.
            text: Embeddings of the class names, ``[N, any width]``.
            unlabelled: The same sets for a pile, as tensors or as arrays on disk. Of one that is
                too large for an episode, an inductive method reads a fair sample.
            scale: A factor on the logits that the support alone gives.

        Returns:
            The method's own head. Without one, or if the method is transductive, a head that
                forms episodes of the support and the queries of each call.
        """
        device, pile = support[GLOBAL].device, unlabelled if count(unlabelled) else None
        if pile and not self.transductive:
            rows = deal(pile, ceil(count(pile) / block_size(int(y.max()) + 1)))[0]
            pile = take(pile, rows, device)
        if self.transductive or not self.has_head:
            head = EpisodeHead(self, support, y.to(device), text, pile)
            head.scale = scale
            return head
        return self.scaled_head(graph_of(support, y, text, None, pile), scale)

    def scaled_logits(self, graph: EpisodeGraph, scale: float) -> Tensor:
        """Classifies the queries of one episode, with a calibration.

        Args:
            graph: An episode.
            scale: A factor on the logits that the support alone gives.

        Returns:
            ``[query images, ways]``.
        """
        return scale * self(graph)

    def scaled_head(self, graph: EpisodeGraph, scale: float) -> Head:
        """Fits one episode, with a calibration.

        Args:
            graph: An episode.
            scale: A factor on the logits that the support alone gives.

        Returns:
            Its head.
        """
        head = self.fit(graph)
        head.scale = scale
        return head

    def loss(self, graph: EpisodeGraph) -> Tensor:
        """Computes the training loss; by default cross-entropy.

        Args:
            graph: An episode or a batch, with ``y``.

        Returns:
            A mean over the episodes.
        """
        return episode_cross_entropy(self(graph), graph)

    @property
    def learns(self) -> bool:
        """Whether it has parameters to train on episodes."""
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def prepares(self) -> bool:
        """Whether `prepare` reads the training classes."""
        return type(self).prepare is not Method.prepare

    def prepare(self, classes: Classes) -> None:
        """Solves closed-form parts before training.

        Args:
            classes: Called, it gives a graph per training class, whose support is its images.
        """

    def references(self, trained: bool = False) -> References:
        """Chooses the methods to report beside this one.

        They are those of its options, and a simple method that has the same information:
        whitening if it sees training classes, and label propagation if it is transductive.

        Args:
            trained: Whether the run sees training classes anyway, as fine-tuning does.

        Returns:
            ``(method, options)`` by label. The first is the baseline.
        """
        trained = trained or self.learns or self.prepares
        fair = {"whitening": trained, "labelprop": self.transductive}
        listed = self.options.references()
        known = {method_name(type(self)), *(name for name, _ in listed.values())}
        return listed | {name: (name, {}) for name in fair if fair[name] and name not in known}

    def with_edges(self, graph: EpisodeGraph) -> EpisodeGraph:
        """Lists the edges that the method passes messages along.

        Args:
            graph: An episode or a batch.

        Returns:
            A graph on which the method gives the same logits, by its explicit route.
        """
        raise NoEdgesError(f"{type(self).__name__} passes no messages; leave out --explicit-edges.")

    def set_precision(self, precision: str) -> Self:
        """Sets the precision of patch matching, which is most of a head's arithmetic.

        Args:
            precision: ``"fp32"`` or ``"bf16"``.

        Returns:
            The method itself.
        """
        for module in self.modules():
            if isinstance(module, PatchMatching):
                module.products = torch.bfloat16 if precision == "bf16" else None
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the optimiser's groups; one without an ``lr`` takes the run's."""
        return [{"params": list(self.parameters())}]


def apply_head(head: Head, graph: EpisodeGraph, patches: bool = False) -> Tensor:
    """Returns the logits ``[query images, most ways]`` of a head, which may read ``patches``."""
    query = {**sets_of(graph, Role.QUERY), **(patch_sets(graph, Role.QUERY) if patches else {})}
    real = by_episode(query[GLOBAL], graph.num_queries)[1]
    return select(head(padded(query, graph.num_queries)), real)
