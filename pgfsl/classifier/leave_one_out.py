"""What the examples say of the classifier, when each in turn is left out and then classified."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pgfsl.classifier.answers import printable
from pgfsl.data.labels import Label

FOLDS, FEW_FOLDS = 20, 5
CONFUSIONS = 5
DEPENDENCE = 2  # each photo is both tested and an example, so this many count as one trial
SCALES = torch.linspace(-3, 3, 121)  # logarithms of the factors on the logits that are tried


@dataclass(frozen=True)
class Estimate:
    """A leave-one-out estimate, from the classes that have two different photos or more.

    Attributes:
        accuracy: In percent; None if there is no such class.
        interval: Its 95% interval: Wilson's, for half as many independent photos.
        tested: The photos that it rests on.
        untested_classes: The classes with a single photo.
        duplicates: Images that repeat another of their class. They are left out along with it.
        confusions: The commonest ``(true label, given label, photos)``.
    """

    accuracy: float | None = None
    interval: tuple[float, float] | None = field(init=False)
    tested: int = 0
    untested_classes: int = 0
    duplicates: int = 0
    confusions: Sequence[tuple[Label, Label, int]] = ()

    def __post_init__(self) -> None:
        share, count = (self.accuracy or 0) / 100, self.tested / DEPENDENCE
        interval = wilson_interval(share, count) if count else None
        object.__setattr__(self, "interval", interval)

    def __str__(self) -> str:
        if self.interval is None:
            lines = ["No accuracy estimate: it takes two classes, and two different photos of one."]
        else:
            lines = [f"Leave-one-out accuracy: {self.accuracy:.1f}% of {self.tested:,} photos"]
            lines[0] += " (95% interval {:.1f} to {:.1f})".format(*self.interval)
            if self.untested_classes:
                lines += [f"Classes with a single photo, not tested: {self.untested_classes:,}"]
        if self.duplicates:
            lines += [f"Duplicates, counted once with their originals: {self.duplicates:,}"]
        if self.confusions:
            lines += ["Most confused:"]
            lines += [printable(f"  {a} taken for {b}: {n}") for a, b, n in self.confusions]
        return "\n".join(lines)


def wilson_interval(share: float, count: float, z: float = 1.959964) -> tuple[float, float]:
    """The 95% interval, in percent, of a ``share`` that was seen in ``count`` trials."""
    centre, total = share + z**2 / (2 * count), 1 + z**2 / count
    half = z * (share * (1 - share) / count + (z / (2 * count)) ** 2) ** 0.5
    return max(0.0, 100 * (centre - half) / total), min(100.0, 100 * (centre + half) / total)


def folds(photo: Tensor, y: Tensor, most: int | None = None) -> list[tuple[Tensor, Tensor]]:
    """Masks of the images to keep and to test. Each fold leaves out one photo of every class that
    can spare it, with its copies; beyond ``FOLDS`` photos a class, it leaves out several. If all
    classes are that large, ``FEW_FOLDS`` folds tell as much.

    With ``most``, a fixed random choice of that many photos is tested.
    """
    is_first, fold = photo == torch.arange(len(y)), torch.full_like(y, -1)
    count = FEW_FOLDS if y[is_first].unique(return_counts=True)[1].min() > FOLDS else FOLDS
    for label in y.unique():
        if len(firsts := (is_first & (y == label)).nonzero().view(-1)) > 1:
            fold[firsts] = torch.arange(len(firsts)) % count
    if most is not None:
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        fold[order[fold[order] >= 0][most:]] = -1
    return [(fold[photo] != f, fold == f) for f in fold[fold >= 0].unique()]


def estimate(
    predicted: Tensor, true: Tensor, photo: Tensor, y: Tensor, classes: Sequence[Label]
) -> Estimate:
    pairs = zip(true.tolist(), predicted.tolist(), strict=True)
    wrong = Counter((classes[a], classes[b]) for a, b in pairs if a != b)
    return Estimate(
        accuracy=100 * (len(true) - wrong.total()) / len(true) if len(true) else None,
        tested=len(true),
        untested_classes=int((y[photo.unique()].bincount() == 1).sum()),
        duplicates=len(photo) - len(photo.unique()),
        confusions=[(a, b, count) for (a, b), count in wrong.most_common(CONFUSIONS)],
    )


def fit_scale(logits: Tensor, true: Tensor, spread: float) -> float:
    """The likeliest factor on held-out ``logits``, whose logarithm has this prior deviation."""
    offered = logits.gather(1, true[:, None]).view(-1).isfinite()  # a shortlist may lack the class
    logits, true = logits[offered], true[offered]
    # As floats: small tensors kept between large ones stop the allocator from reusing their room.
    losses = Tensor([float(cross_entropy(s * logits, true, reduction="sum")) for s in SCALES.exp()])
    return float(SCALES[(losses + (SCALES / spread).square() / 2).argmin()].exp())
