"""The part of a CLIP embedding that says what a picture shows, and not how it was taken."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pgfsl.encoders.kept import Contents, kept
from pgfsl.encoders.text import encode_names, text_tower_key

if TYPE_CHECKING:
    from pgfsl.data.loader import Rows

NOUNS = slice(7, None, 22)  # 993 of the nouns of ImageNet-22k
PROMPT = "a photo of a {}."


def concept_filter(clip: str) -> Tensor:
    """Computes a matrix that keeps the directions in which nouns differ, and damps the others.

    It is ``C (C + I)⁻¹``, where ``C`` is the covariance of many nouns' text embeddings at a mean
    variance of 1. It is worked out once for each model, and kept in the cache folder.

    Args:
        clip: An open_clip model.

    Returns:
        Shape ``[d, d]``.
    """

    def make() -> Contents:
        from timm.data import ImageNetInfo

        lemmas = ImageNetInfo("imagenet-22k").label_descriptions()[NOUNS]
        nouns = encode_names([lemma.split(",")[0] for lemma in lemmas], clip, [PROMPT])
        c = torch.from_numpy(nouns).T.cov()
        c /= c.diagonal().mean()
        matrix = torch.linalg.solve(c + torch.eye(len(c)), c).contiguous()
        return {"filter": matrix}, {"model": clip}

    return kept("concepts", f"{text_tower_key(clip)} {NOUNS} {PROMPT}", make)[0]["filter"]


@dataclass(frozen=True)
class Projected:
    """``rows @ matrix``, worked out as rows are read."""

    rows: "Rows"
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[0], self.matrix.size(1)

    def __getitem__(self, images: np.ndarray) -> np.ndarray:
        return (torch.from_numpy(self.rows[images]) @ self.matrix).numpy()
