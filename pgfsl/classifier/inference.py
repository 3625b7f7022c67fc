"""From a stream of images to their answers, a chunk at a time."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from pgfsl.classifier.answers import Answer, check_limits
from pgfsl.classifier.label_sets import LabelSets
from pgfsl.classifier.model import Model
from pgfsl.classifier.pipeline import Sets
from pgfsl.data.images import Images, as_images
from pgfsl.errors import InputError, some
from pgfsl.progress import progress

CHUNK, GPU_CHUNK = 256, 2048  # images; decoding runs ahead of a GPU within a chunk
MIN_IMPLIED = 50  # images of a transductive call, from which its label sets go by that call


@dataclass(frozen=True)
class Scored:
    """Some images. The tensors have a row for each one that is not in ``errors``."""

    images: Images
    errors: dict[int, InputError]
    logits: Tensor
    strangeness: Tensor
    together: bool


def features(model: Model, images: Any) -> Iterator[tuple[Images, Sets, dict[int, InputError]]]:
    """Files go through the feature cache. Pictures in memory do not, as they may never end."""
    if isinstance(images, Iterator):
        total, images = 0, chain(first := list(islice(images, 1)), images)
    else:
        total, first = len(images := as_images(images)), images
    head = as_images(first)
    cache = any(os.path.isfile(head.name(i)) for i in range(len(head))[:CHUNK])  # noqa: PTH113
    extractor = model.pipeline.extractor
    size = CHUNK if extractor.device.type == "cpu" else GPU_CHUNK
    with progress("Classifying" if total > CHUNK else None, total, unit="image") as bar:
        for chunk in extractor.stream(images, size, cache):
            if sys.stderr.isatty():
                bar.clear()  # the caller may print the answers
            yield chunk.images, chunk.sets, chunk.errors
            bar.update(len(chunk.images))


def score(model: Model, images: Any, *, strict: bool = True) -> Iterator[Scored]:
    """A transductive method gets all images at once, so that their order never matters."""
    if model.pile and model.pipeline.wants_transductive:  # an image must not count twice
        images = as_images(images)
        model = replace(model, pile=model.pile.excluding(_digests(images)))
    if together := model.head[1]:
        images = as_images(images)
        chunks: Any = [(images, *model.pipeline.extractor.mapped(images, "images"))]
    else:
        chunks = features(model, images)
    for chunk, sets, errors in chunks:
        if strict:
            refuse_unreadable(errors)
        yield Scored(chunk, errors, *model.score_features(sets), together)


def refuse_unreadable(errors: dict[int, InputError]) -> None:
    if errors:
        reasons = some(errors.values(), 3).rstrip(".")
        raise InputError(f"{reasons}. stream() answers the other images.")


def answers(
    model: Model,
    images: Any,
    top_k: int = 1,
    reject: bool = False,
    max_strangeness: float = 1.0,
    coverage: float | None = None,
) -> Iterator[Answer]:
    """See :meth:`FewShotClassifier.stream`."""
    check_limits(top_k, max_strangeness)
    if coverage is not None and not 0 < coverage < 1:
        raise InputError(f"coverage must be between 0 and 1, not {coverage}.")
    for scored in score(model, images, strict=False):
        rows = _rows(model, scored, top_k, coverage)
        for i in range(len(scored.images)):
            if i in scored.errors:
                yield Answer(scored.images.name(i), error=str(scored.errors[i]))
                continue
            top, strangeness, labels = next(rows)
            yield Answer.of(
                scored.images.name(i), top, strangeness, reject, max_strangeness, labels
            )


def label_sets_for(model: Model, logits: Tensor, together: bool) -> LabelSets:
    """Left-out photos tell nothing of a call's own graph, nor of classes that have no photos."""
    if together and len(logits) >= MIN_IMPLIED:
        return LabelSets.implied(logits)
    return model.label_sets if model.has_photos.all() else LabelSets()


def _rows(model: Model, scored: Scored, top_k: int, coverage: float | None) -> Iterator[Any]:
    classes = model.classes
    label_sets = label_sets_for(model, scored.logits, scored.together) if coverage else None
    parts = zip(scored.logits.split(CHUNK), scored.strangeness.split(CHUNK), strict=True)
    for logits, strangeness in parts:
        logs = logits.double().log_softmax(1)
        values, best = logs.topk(min(top_k, len(classes)))
        tops = (
            [(classes[c], p) for c, p in zip(*row, strict=True)]
            for row in zip(best.tolist(), values.exp().tolist(), strict=True)
        )
        sets: Any = [None] * len(logs)
        if label_sets and coverage:
            sizes = label_sets(logs, coverage).sum(1).tolist()
            ranked = torch.topk(logs, max(sizes)).indices.tolist()
            sets = [
                tuple(classes[c] for c in row[:n]) for row, n in zip(ranked, sizes, strict=True)
            ]
        yield from zip(tops, strangeness.tolist(), sets, strict=True)


def _digests(images: Images) -> Iterator[bytes]:
    for i in range(len(images)):
        with suppress(InputError):  # it is reported with the answers
            yield images.digest(i)
