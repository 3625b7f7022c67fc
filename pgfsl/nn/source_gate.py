"""How much each of fusion's sources counts, by what the support shows of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

KINDS = 4  # of views: the first encoder's token, a further one's, and a middle layer of each
PATCHES_AT_FIRST = -2.5  # the logit of the patches' share, where nothing speaks for or against them
TYPICAL_ACCURACY = 0.7


class Readings(NamedTuple):
    """What a batch of supports shows. An accuracy is a `soft_accuracy` on left-out images.

    Attributes:
        reliability: Of the accuracies: 0 at one shot, and towards 1 with more, ``[episodes]``.
        accuracy: Of each view, ``[episodes, views]``.
        crowding: How much alike some classes are in each view, ``[episodes, views]``.
        patch_accuracy: Of the patch graph, ``[episodes]``; None if there are no patches.
        cues: How narrow the domain is and how cluttered the pictures are, ``[episodes, 2]``.
    """

    reliability: Tensor
    accuracy: Tensor
    crowding: Tensor
    patch_accuracy: Tensor | None
    cues: Tensor


class Weights(NamedTuple):
    """The views' shares ``[episodes, views]``, and factors on three terms, each ``[episodes]``."""

    views: Tensor
    ridge: Tensor
    names: Tensor
    patches: Tensor


class SourceGate(torch.nn.Module):
    """A linear map, without a bias, from `Readings` to changes in the logarithms of the weights.

    So a support that shows nothing leaves the weights as they were. It has 34 parameters.

    Shapes:
        ``prior`` holds the logits of the views' shares, ``[episodes, views]``, and ``kinds`` is
        ``[views]``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.by_kind = Parameter(torch.zeros(3, KINDS))
        self.by_view = Parameter(torch.zeros(2))
        self.terms = Parameter(torch.zeros(5, 4))

    def forward(self, readings: Readings, prior: Tensor, kinds: Tensor) -> Weights:
        reliability, accuracy = readings.reliability[:, None], readings.accuracy
        by_kind, by_view, terms = (p.to(prior) for p in (self.by_kind, self.by_view, self.terms))
        context = torch.cat([readings.cues, 2 * reliability], 1)
        own = torch.stack([8 * reliability * accuracy, readings.crowding], -1)
        views = (prior + context @ by_kind[:, kinds] + own @ by_view).softmax(1)

        blend = (views * accuracy).sum(1, keepdim=True)
        has_patches = readings.patch_accuracy is not None
        lead = (
            0 * blend
            if readings.patch_accuracy is None
            else readings.patch_accuracy[:, None] - blend
        )
        evidence = reliability * torch.cat([4 * (blend - TYPICAL_ACCURACY), 8 * lead], 1)
        ridge, names, patches, share = (torch.cat([context, evidence], 1) @ terms / 2).unbind(1)
        share = has_patches * torch.sigmoid(PATCHES_AT_FIRST + 4 * share)
        return Weights(views, (1 - share) * ridge.exp(), names.exp(), share * patches.exp())


def soft_accuracy(scores: Tensor, labels: Tensor) -> Tensor:
    """The mean probability of the true class, on scores that are brought to one scale.

    Args:
        scores: ``[..., images, ways]``, with NaN for an absent class.
        labels: One-hot, and zero for an image that does not count.

    Returns:
        ``[...]``, which is 0 if no image counts.
    """
    counted = labels.sum(-1)
    total = counted.sum(-1).clamp(min=1)
    scores = scores - scores.nanmean(-1, keepdim=True)
    variance = (scores.square().nanmean(-1) * counted).sum(-1) / total
    scores = 3 * scores / variance.sqrt().clamp(min=1e-4)[..., None, None]
    return (scores.nan_to_num(-torch.inf).softmax(-1) * labels).sum((-2, -1)) / total
