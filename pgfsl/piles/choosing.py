"""Which images of a pile are most worth labelling."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pgfsl.classifier.examples import take
from pgfsl.classifier.model import Model, model_of
from pgfsl.data.images import as_images
from pgfsl.data.labels import Label
from pgfsl.errors import InputError
from pgfsl.methods.feature_sets import Tables, count
from pgfsl.methods.options import GLOBAL
from pgfsl.ops.neighbours import gram
from pgfsl.piles.neighbours import sample, smoothed

if TYPE_CHECKING:
    from pgfsl.classifier import FewShotClassifier

MAX_SUGGESTIONS = 2500
CANDIDATES = 5000  # all their pairs are compared
SHARPNESS = 6.0  # of the kernel exp(SHARPNESS * (cos - 1))


@dataclass(frozen=True)
class Suggestion:
    """An image to label.

    Attributes:
        path: The image's path, or ``image #i``.
        index: Its position in the pile.
        covers: About how many of the pile's images are nearer to it than to any other suggestion
            or known example.
        guess: The fitted classifier's label for it, if one was given.
        unfamiliar: Whether it is unlike that classifier's classes, and so may start a new one.
    """

    path: str
    index: int
    covers: int
    guess: Label | None = None
    unfamiliar: bool | None = None


def suggest(
    images: Any, n: int, classifier: "FewShotClassifier | Model | None" = None
) -> list[Suggestion]:
    """Picks the images whose labels would say most about the rest of a pile.

    Each next image is the one that best covers what is still uncovered (MaxHerding, Bae et al.
    2024), in features that are smoothed over the pile's nearest-neighbour graph.

    Args:
        images: The pile: paths, PIL images or arrays. Unreadable ones are named and passed over.
        n: How many to pick, up to 2,500. There are fewer if the pile has fewer distinct images.
        classifier: Its encoders are used. If it is fitted, its examples count as labelled.

    Returns:
        The suggestions, best first.

    Example:
        >>> pile = [np.full((8, 8, 3), level, np.uint8) for level in (0, 5, 10, 245, 250, 255)]
        >>> tiny = FewShotClassifier(backbone="test_vit:random", clip="none")
        >>> [suggestion.covers for suggestion in suggest(pile, 2, tiny)]
        [3, 3]
    """
    if not 1 <= n <= MAX_SUGGESTIONS:
        raise InputError(f"The number of suggestions must be from 1 to {MAX_SUGGESTIONS:,}.")
    model, images = model_of(classifier), as_images(images)
    tables, readable = model.encode_pile(images)
    rows, covers = choose(tables, n, model.examples.features)
    more: Any = [()] * len(rows)
    if model.classes and len(rows):
        logits, strangeness = model.score_features(take(tables, rows))
        guesses = [model.classes[c] for c in logits.argmax(1)]
        more = zip(guesses, (strangeness > 1).tolist(), strict=True)
    chosen = zip(readable[rows.numpy()].tolist(), covers.tolist(), more, strict=True)
    return [Suggestion(images.name(i), i, covered, *rest) for i, covered, rest in chosen]


def choose(pile: Tables, n: int, known: Tables | None = None) -> tuple[Tensor, Tensor]:
    """Up to ``n`` rows of ``pile``, best first, and the number of images that each stands for."""
    rows, sets = sample(pile, CANDIDATES)
    sampled, labelled = len(rows), sample(known, CANDIDATES)[1] if known else {}
    sets = {name: torch.cat([x, labelled[name]]) if known else x for name, x in sets.items()}

    # One node for each distinct image, in an order that does not depend on the pile's.
    distinct, node = sets[GLOBAL].unique(dim=0, return_inverse=True)
    first = node.new_full((len(distinct),), len(node))
    first.scatter_reduce_(0, node, torch.arange(len(node)), "amin")
    x, _ = smoothed({name: x[first] for name, x in sets.items()})
    kernel = gram(x).sub_(1).mul_(SHARPNESS).exp_()

    examples = node[sampled:].unique()
    chosen = herd(kernel, n, examples)
    nearest = kernel[torch.cat([chosen, examples])].argmax(0)[node[:sampled]]
    covers = nearest.bincount(minlength=len(chosen))[: len(chosen)] * count(pile) / sampled
    return rows[first[chosen]], covers.round().long()


def herd(kernel: Tensor, n: int, labelled: Tensor) -> Tensor:
    """Greedily raises the sum, over the nodes, of the kernel to the nearest labelled or chosen."""
    covered = kernel[labelled].amax(0) if len(labelled) else torch.zeros(len(kernel))
    gain = torch.cat([(part - covered).relu_().sum(1).double() for part in kernel.split(256)])
    gain[labelled], chosen = -torch.inf, []
    for _ in range(min(n, len(kernel) - len(labelled))):
        chosen.append(best := int(gain.argmax()))
        for nodes in (kernel[best] > covered).nonzero().view(-1).split(256):
            before, after = covered[nodes, None], kernel[best, nodes, None]
            gain -= kernel[nodes].clamp_(before, after).sub_(before).sum(0)
        covered, gain[best] = covered.maximum(kernel[best]), -torch.inf
    return torch.tensor(chosen, dtype=torch.long)
