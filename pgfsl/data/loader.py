"""From features and a list of episodes to PyG batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pgfsl.data.episodes import Episodes, positions
from pgfsl.graph import EpisodeGraph, episode_batch
from pgfsl.mapped import shares_mapped_arrays
from pgfsl.methods.options import GLOBAL, PATCHES
from pgfsl.ops.transfers import upload


class Rows(Protocol):
    """An array with a row for each image, in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, images: np.ndarray, /) -> np.ndarray: ...


@shares_mapped_arrays
@dataclass(frozen=True, eq=False)
class Features:
    """The tokens of a set of items, such as images.

    Args:
        pooled: Global tokens, ``[items, d]``; by default an item's mean patch.
        patches: Shape ``[items, patches, d]``; or ``[all patches, d]`` with ``patch_counts``.
        text: Embeddings of the class names, ``[classes, any width]``.
        extra: Further feature sets by name, each with one row per item.
        patch_counts: Shape ``[items]``, for items with different numbers of tokens.
    """

    pooled: Rows | None = None
    patches: Rows | None = None
    text: np.ndarray | None = None
    extra: Mapping[str, Rows] = field(default_factory=dict)
    patch_counts: np.ndarray | None = None

    def graph(self, episodes: Episodes, device: torch.device | str = "cpu") -> EpisodeGraph:
        """Returns episodes as one batch of graphs, with the queries' labels as ``y``.

        Args:
            episodes: Drawn from these items.
            device: Where the batch is built.
        """
        sets, tensor = self.take(episodes, device), torch.from_numpy
        ragged = {}
        if self.patch_counts is not None and PATCHES in sets:
            ragged["patch_counts"] = tensor(self.patch_counts[episodes.images])
        if episodes.unlabelled is not None:
            ragged["num_unlabelled"] = tensor(episodes.unlabelled)
        return episode_batch(
            sets.pop(GLOBAL),
            sets.pop(PATCHES, None),
            tensor(episodes.support_y),
            num_ways=tensor(episodes.ways),
            num_support=tensor(episodes.num_support),
            num_queries=tensor(episodes.num_queries),
            query_y=tensor(episodes.query_y),
            text=None if self.text is None else _take(self.text, episodes.classes, device),
            features=sets,
            **ragged,
        )

    def take(self, episodes: Episodes, device: torch.device | str) -> dict[str, Tensor]:
        """Returns each feature set's rows in float32, by the set's name.

        Args:
            episodes: Their ``images`` are the rows to take.
            device: Where the rows go.
        """
        items = episodes.images
        sets = {name: _take(rows, items, device) for name, rows in self.extra.items()}
        if self.pooled is not None:
            sets[GLOBAL] = _take(self.pooled, items, device)
        if self.patches is None:
            return sets
        if self.patch_counts is None:
            sets[PATCHES] = _take(self.patches, items, device)
            return sets if GLOBAL in sets else sets | {GLOBAL: sets[PATCHES].mean(1)}
        counts = self.patch_counts[items]
        rows = np.repeat(self._first_patches[items], counts) + positions(counts)
        sets[PATCHES] = _take(self.patches, rows, device)
        if GLOBAL not in sets:
            lengths = upload(torch.from_numpy(counts), device)
            sets[GLOBAL] = torch.segment_reduce(sets[PATCHES], "mean", lengths=lengths, unsafe=True)
        return sets

    def ahead(self, parts: Iterable[Episodes]) -> Iterator["Features"]:
        """Says which episodes come next, so that features which have images to decode can start.

        Args:
            parts: What :meth:`graph` will be given, in turn.

        Returns:
            For each part, the features to build its graph from.
        """
        return (self for _ in parts)

    def batch_size(self, episodes: Episodes, device: torch.device | str = "cpu") -> int:
        """Returns how many episodes to take at once when nothing else decides it.

        Args:
            episodes: Their mean size counts.
            device: An accelerator takes larger batches.
        """
        tables = [rows for rows in (self.pooled, *self.extra.values()) if rows is not None]
        per_item = float(sum(np.prod(rows.shape[1:]) for rows in tables))
        if self.patches is not None:
            tokens = 1 if self.patch_counts is None else self.patch_counts.max()
            per_item += tokens * np.prod(self.patches.shape[1:])
        floats = per_item * len(episodes.images) / len(episodes)
        budget = 1 << 22 if torch.device(device).type == "cpu" else 1 << 27
        return int(np.clip(budget // max(floats, 1), 1, 256))

    @cached_property
    def _first_patches(self) -> np.ndarray:
        assert self.patch_counts is not None
        return self.patch_counts.cumsum() - self.patch_counts


class EpisodeLoader(DataLoader):
    """Batches of episode graphs, each built in one step.

    Args:
        features: Of the items that the episodes were drawn from.
        episodes: In the order in which they come. ``episodes.shuffled()`` mixes their queries.
        batch_size: Episodes per batch; by default as many as make a few megabytes.
        options: ``DataLoader``'s other options, such as ``num_workers``.

    Example:
        >>> from pgfsl.data import EpisodeSpec, sample_episodes
        >>> features = Features(np.zeros((12, 8), np.float32))
        >>> episodes = sample_episodes(np.arange(12) % 3, EpisodeSpec(2, 1, 3), 10)
        >>> [batch.num_graphs for batch in EpisodeLoader(features, episodes, 6)]
        [6, 4]
    """

    def __init__(
        self,
        features: Features,
        episodes: Episodes,
        batch_size: int | None = None,
        **options: object,
    ) -> None:
        super().__init__(
            range(len(episodes)),  # type: ignore[arg-type]
            batch_size or features.batch_size(episodes),
            collate_fn=self._graph,
            **{"generator": torch.Generator()} | options,  # type: ignore[arg-type]
        )
        self.features, self.episodes = features, episodes

    def _graph(self, numbers: list[int]) -> EpisodeGraph:
        return self.features.graph(self.episodes[numbers])


def _take(rows: Rows, index: np.ndarray, device: torch.device | str) -> Tensor:
    return upload(torch.as_tensor(rows[index]), device).float()
