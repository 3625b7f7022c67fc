"""Piles as users have them: of any size, skewed, with strangers and copies, from any encoder."""

import re
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pgfsl.graph.schema import UNKNOWN
from pgfsl.methods.heads import Sets
from pgfsl.methods.options import CLIP, GLOBAL, LAYERS, PATCHES
from pgfsl.methods.pile_views import DEPTHS

MAX_WAYS = 60
SHOTS = 1, 1, 1, 2, 3, 4, 4, 5, 8


@dataclass(frozen=True)
class Encoded:
    """A dataset's feature sets and labels, its class ids, and their names' embeddings if any."""

    sets: Sets
    labels: np.ndarray
    classes: tuple[str, ...]
    text: Tensor | None


@dataclass(frozen=True)
class Sample:
    """The images of an episode, any of whose originals may be chosen as its support.

    Attributes:
        labels: Within the episode, or -100 for a stranger.
        originals: The number of first images, which are neither strangers nor copies.
        shots: Of each class.
    """

    sets: Sets
    labels: Tensor
    originals: int
    shots: np.ndarray
    text: Tensor | None

    def plus(self, sets: Sets, labels: Tensor) -> "Sample":
        joined = {name: torch.cat([x, sets[name]]) for name, x in self.sets.items()}
        return replace(self, sets=joined, labels=torch.cat([self.labels, labels]))

    def draw_support(self, rng: Generator) -> np.ndarray:
        labels = self.labels[: self.originals].numpy()
        chosen = (
            rng.permutation(np.flatnonzero(labels == c))[:k] for c, k in enumerate(self.shots)
        )
        return np.concatenate(list(chosen))


def draw_sample(datasets: list[Encoded], max_pile: int, rng: Generator) -> Sample:
    """Draws a dataset, its classes, the size and skew of the pile, its flaws, and an encoder."""
    data = regrouped(datasets[rng.integers(len(datasets))], rng)
    order = rng.permutation(data.labels.max() + 1)
    ways = len(order) if rng.random() < 0.3 else log_uniform(min(len(order), 3), len(order), rng)
    classes, has_strangers = order[: min(ways, MAX_WAYS)], rng.random() < 0.2
    rows = [rng.permutation(np.flatnonzero(data.labels == c)) for c in classes]
    sizes = np.array([len(own) for own in rows])
    shots = rng.integers(1, 8, len(rows)) if rng.random() < 0.15 else rng.choice(SHOTS)
    shots = np.minimum(shots, sizes // 2)

    counts = np.ceil((sizes - shots) * _shares(len(rows), rng)).astype(int)
    pile = np.concatenate([own[k : k + n] for own, k, n in zip(rows, shots, counts, strict=True)])
    size = rng.choice(
        [log_uniform(1, 60, rng), log_uniform(40, 400, rng), max_pile // 2, max_pile],
        p=[0.2, 0.25, 0.43, 0.12],
    )
    pile = rng.permutation(pile)[: max(min(size, max_pile // (1 + has_strangers)), 1)]
    images = np.concatenate([*(own[:k] for own, k in zip(rows, shots, strict=True)), pile])
    labels = torch.from_numpy(order.argsort()[data.labels[images]])
    text = None if data.text is None else data.text[classes]
    sample = Sample(_rows(data.sets, images), labels, len(images), shots, text)

    if has_strangers:  # of this dataset's other classes, or of another dataset
        others = order[len(classes) :][: len(classes) + 1]
        if not len(others) or rng.random() < 0.3:
            strange = [other for other in datasets if other.sets is not data.sets] or [data]
            other = strange[rng.integers(len(strange))]
            if other is not data:
                data, others = (
                    other,
                    rng.permutation(len(other.classes))[: log_uniform(2, 30, rng)],
                )
        strangers = rng.permutation(np.flatnonzero(np.isin(data.labels, others)))
        strangers = strangers[: int(len(pile) * rng.uniform(0.2, 1.2))]
        sample = sample.plus(_rows(data.sets, strangers), torch.full((len(strangers),), UNKNOWN))
    if rng.random() < 0.1:
        sample = _with_copies(sample, max_pile // 6, rng)
    sets = _as_another_encoder(sample.sets, rng)
    return replace(sample, sets=sets, text=text if CLIP in sets else None)


def regrouped(data: Encoded, rng: Generator) -> Encoded:
    """Sometimes merges classes, so that a class is several clusters, or cuts across them.

    Ids such as ``red striped star`` or ``Fruit/Apple/Gala`` are merged by some of their parts.
    """
    parts = [re.split("[/ ]", name) for name in data.classes]
    depth, count = min(map(len, parts)), len(parts)
    few_images = len(data.labels) < 10 * count
    if depth > 1 and rng.random() < (0.7 if few_images else 0.15):
        kept = rng.permutation(depth)[: rng.integers(1, depth)]
        groups = np.unique([" ".join(p[i] for i in kept) for p in parts], return_inverse=True)[1]
    elif count >= 6 and rng.random() < 0.12:
        groups = rng.permutation(count) % (count // rng.integers(2, 4))
    else:
        return data
    return replace(data, labels=groups[data.labels], text=None) if groups.any() else data


def _shares(ways: int, rng: Generator) -> np.ndarray:
    """The part of each class's images that is in the pile: all, or skewed with some missing."""
    if rng.random() < 0.45:
        return np.ones(ways)
    shares = rng.gamma(rng.choice([0.7, 2, 2, 4]), size=ways) + 1e-3
    shares[rng.permutation(ways)[1:]] *= rng.random(ways - 1) > rng.choice([0, 0.25, 0.25, 0.6])
    return np.minimum(shares / np.quantile(shares[shares > 0], 0.8), 1)


def _with_copies(sample: Sample, most: int, rng: Generator) -> Sample:
    """Adds bursts of near-copies, each moved a little as one image differs from another."""
    count = len(sample.labels)
    copied = rng.integers(count, size=log_uniform(1, max(2, count // 8), rng))
    copied = np.repeat(copied, [log_uniform(1, 20, rng) for _ in copied])[:most]
    (a, b), noise = rng.integers(count, size=(2, len(copied))), rng.uniform(0, 0.25)
    sets = {name: x[copied] + noise * (x[a] - x[b]) for name, x in sample.sets.items()}
    return sample.plus(sets, sample.labels[copied])


def _as_another_encoder(sets: Sets, rng: Generator) -> Sets:
    """Sometimes one encoder, features without layers, or a weak encoder made of their parts."""
    second = rng.random() < 0.4 and CLIP in sets
    pooled, layers = (
        sets.get(k) for k in ((CLIP, f"{CLIP}_{LAYERS}") if second else (GLOBAL, LAYERS))
    )
    assert pooled is not None
    kind = rng.choice(["all", "one", "bare", "shallow", "narrow"], p=[0.6, 0.17, 0.08, 0.1, 0.05])
    if kind == "all":  # the patch graph is slow, and changes only the first answers
        return sets if rng.random() < 0.4 else {k: x for k, x in sets.items() if k != PATCHES}
    if kind == "narrow":
        return {GLOBAL: pooled[:, rng.permutation(pooled.size(1))[: rng.integers(16, 64)]]}
    if kind == "bare" or layers is None:
        return {GLOBAL: pooled}
    if kind == "one":
        return {GLOBAL: pooled, LAYERS: layers}
    depth = int(rng.integers(DEPTHS))
    below = {LAYERS: layers[:, [depth * i // (DEPTHS - 1) for i in range(DEPTHS)]]}
    return {GLOBAL: layers[:, depth], **(below if rng.random() < 0.5 else {})}


def _rows(sets: Sets, rows: np.ndarray) -> Sets:
    return {name: x[rows] for name, x in sets.items()}


def log_uniform(low: int, high: int, rng: Generator) -> int:
    """Draws from ``low`` to ``high``, with each doubling equally likely."""
    return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))
