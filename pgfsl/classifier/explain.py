"""Which patches of an image speak for a class, and which patches of its examples they meet."""

from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl.classifier.answers import printable
from pgfsl.classifier.inference import answers
from pgfsl.classifier.model import Model
from pgfsl.data.images import as_images
from pgfsl.data.labels import Label
from pgfsl.errors import InputError
from pgfsl.methods.heads import PatchHead, embed
from pgfsl.methods.options import GLOBAL, PATCHES
from pgfsl.nn.similarity import top_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIZE = 640  # pixels
PAIRS = 8  # drawn for each class
APART = 0.12  # the least distance between their places in the image, whose sides are 1


@dataclass(frozen=True, eq=False)
class Match:
    """The example of one class that is nearest to the image, and the patches that they share.

    Attributes:
        label: The class.
        score: Its probability.
        path: The example's path or file name.
        example: Its picture.
        similarity: ``[rows, columns]``, each patch of the image's best cosine with the example's.
        pairs: ``[pairs, 2, 2]``: a place in the image and its match in the example, as ``(x, y)``
            from 0 to 1. Each patch is the other's best match.
        cosines: ``[pairs]``.
        evidence: ``[rows, columns]``, each patch of the image's cosine with the class's weighted
            mean patch. This and the next two are None unless the method has a patch graph.
        counted: Which of those the method averages, to give the class's patch score.
        weights: ``[rows, columns]``, the weights that the graph gave the example's patches.
    """

    label: Label
    score: float
    path: str
    example: Image.Image
    similarity: np.ndarray
    pairs: np.ndarray
    cosines: np.ndarray
    evidence: np.ndarray | None = None
    counted: np.ndarray | None = None
    weights: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Explanation:
    """The result of :meth:`FewShotClassifier.explain`.

    Attributes:
        path: The image's path, or ``image #0``.
        image: The image, reduced.
        matches: One for each class, the likeliest first.
        unfamiliar: Whether the image is unlike every class, whatever the scores.
    """

    path: str
    image: Image.Image
    matches: list[Match]
    unfamiliar: bool = False

    def __str__(self) -> str:
        rows = [f"{m.label}  {m.score:.3f}  nearest example: {m.path}" for m in self.matches]
        if self.unfamiliar:
            rows.insert(0, "The image is unfamiliar: it is probably of none of these classes.")
        return "\n".join(map(printable, rows))

    def figure(self) -> "Figure":
        """Returns a figure with one row for each match."""
        from pgfsl.plot.matches import patch_evidence, patch_matches

        name = f"{self.path} (unfamiliar)" if self.unfamiliar else self.path
        draw = patch_matches if self.matches[0].evidence is None else patch_evidence
        return draw(name, self.image, self.matches)

    def save(self, path: str | Path) -> None:
        """Saves the figure.

        Args:
            path: Its suffix gives the format. Only a figure that pgfsl wrote is replaced.
        """
        from pgfsl.plot import save

        save(self.figure(), path)


def explain(model: Model, image: Any, top_k: int, folder: Path | None = None) -> Explanation:
    """Matches ``image`` with the nearest example that can be found of its likeliest classes."""
    images, examples, extractor = as_images([image]), model.examples, model.pipeline.extractor
    picture = images.load(0, SIZE)
    picture.thumbnail((SIZE, SIZE))
    if not examples:
        raise InputError("This classifier has only names, and no examples to compare with.")
    (answer,) = answers(model, images, len(model.classes))
    sets, head = extractor.encode(images).sets, getattr(model.lone_head(), "patches", None)
    cosines = embed(examples.features) @ embed(sets)[0]
    if isinstance(head, PatchHead):
        weights = _patch_weights(model)
        cosines -= 2 * (weights.sum(1) == 0)  # the graph leaves out part of a large class
    order, nearest, chosen = cosines.argsort(descending=True).tolist(), [], []
    for label, score in [pair for pair in answer.top if pair[0] in examples.classes][:top_k]:
        found = (
            (i, row.picture(SIZE, folder))
            for i in order
            if (row := examples.rows[i]).label == label
        )
        i, example = next((pair for pair in found if pair[1]), (0, None))
        if example is None:
            raise InputError(
                f"The classifier holds no pictures, and its examples of {label} are not where "
                "they were. Name their folder with --examples, or fit with --embed-pictures."
            )
        example.thumbnail((SIZE, SIZE))
        nearest.append((label, score, examples.rows[i].name, example))
        chosen.append(i)
    pictures = as_images([picture, *(example for *_, example in nearest)])
    batches = list(extractor.encoder.encode(pictures, patches=True))
    patches = torch.cat([torch.as_tensor(batch.patches) for batch in batches]).float()
    own, *others = normalize(patches, dim=-1)
    salience = own @ normalize(torch.from_numpy(batches[0].pooled[0]), dim=0)
    pairs = zip(nearest, others, strict=True)
    matches = [Match(*about, *match_patches(own @ other.T, salience)) for about, other in pairs]
    if isinstance(head, PatchHead):
        evidence = head.cosines(sets[PATCHES][None].to(head.mean))[0, 0].T.cpu()
        matches = [
            _with_evidence(match, evidence[examples.y[i]], weights[i], head.top_l)
            for match, i in zip(matches, chosen, strict=True)
        ]
    return Explanation(answer.path, picture, matches, answer.unfamiliar)


@torch.no_grad()
def _patch_weights(model: Model) -> Tensor:
    """The weights that the method's graph gives the examples' patches, ``[examples, patches]``."""
    from pgfsl.methods.feature_sets import graph_of  # imports PyG

    method: Any = model.create_method()
    sets = {name: model.examples.features[name] for name in (GLOBAL, PATCHES)}
    graph = graph_of(sets, model.examples.y)
    return method.patch_weights(graph).view(len(model.examples), -1)


def _with_evidence(match: Match, evidence: Tensor, weights: Tensor, top_l: int | None) -> Match:
    count = int(top_count(torch.tensor(len(evidence)), top_l))
    counted = evidence.argsort(descending=True).argsort() < count
    shape = isqrt(len(evidence)), -1
    return replace(
        match,
        evidence=evidence.view(shape).numpy(),
        counted=counted.view(shape).numpy(),
        weights=weights.view(shape).numpy(),
    )


def match_patches(cosines: Tensor, salience: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``similarity``, ``pairs`` and ``cosines`` of a :class:`Match`, from all patches' cosines.

    Backgrounds match well too, so patches that resemble the image's global token come first.
    """
    best, partner = cosines.max(1)
    patch, side = torch.arange(len(best)), round(len(best) ** 0.5)
    places = (torch.stack([patch % side, patch // side], 1) + 0.5) / side
    mutual = patch[cosines.argmax(0)[partner] == patch]
    chosen: list[int] = []
    for i in mutual[(best + salience)[mutual].argsort(descending=True)].tolist():
        if len(chosen) < PAIRS and ((places[chosen] - places[i]).norm(dim=1) > APART).all():
            chosen.append(i)
    pairs = torch.stack([places[chosen], places[partner[chosen]]], 1)
    return best.view(side, side).numpy(), pairs.numpy(), best[chosen].numpy()
