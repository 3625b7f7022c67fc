"""What the classifier's commands do once both sides have the features, beside plain.py.

The features are generated, in the shapes of the default classifier's sets. The peer gets the two
encoders' global tokens, and pgfsl reads its other sets as well.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import plain
import torch
from measure import Row, Work, best_times, row, timed, with_memory
from pipelines import write_images
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl import piles
from pgfsl.classifier.answers import Answer
from pgfsl.classifier.examples import Example, Examples, take
from pgfsl.classifier.model import Model
from pgfsl.classifier.pipeline import Pipeline, Sets
from pgfsl.classifier.unlabelled import Pile
from pgfsl.methods.options import CLIP, GLOBAL

SIZES = (200, 5), (5000, 50)  # images and classes
MIN_GRADE = 60  # percent: of the classes found, the F1 score of an audit, or the accuracy
SHOTS, LATENT, WRONG_EVERY = 4, 48, 21


@dataclass(frozen=True, eq=False)
class Encoded(Model):
    """A model that is handed its pile's features."""

    sets: Sets = field(default_factory=dict)

    def encode_pile(self, images: Any) -> tuple[Sets, np.ndarray]:
        return self.sets, np.arange(len(images))


def generate(y: Tensor, like: Sets) -> Sets:
    """Classes that overlap in a few dimensions, of which each set is a noisy projection."""
    torch.manual_seed(0)
    latent = torch.randn(int(y.max()) + 1, LATENT)[y] + 1.2 * torch.randn(len(y), LATENT)
    sets = {}
    for name, x in like.items():
        signal = (latent @ torch.randn(LATENT, x.numel())).view(len(y), *x.shape[1:])
        sets[name] = (signal + 8 * torch.randn_like(signal)).to(x.dtype)
    return sets


def labelled(pipeline: Pipeline, sets: Sets, y: Tensor) -> Model:
    rows = [Example(label, f"image #{i}", f"{i:032x}") for i, label in enumerate(y.tolist())]
    return Model(pipeline, Examples(rows, sets))


def flat(sets: Sets) -> np.ndarray:
    return torch.cat([normalize(sets[name]) for name in (GLOBAL, CLIP)], 1).numpy()


def jobs(pipeline: Pipeline, like: Sets, images: int, ways: int) -> Iterator[tuple[Any, ...]]:
    """Yields each command, its two sides, and what grades their results."""
    known, y = (torch.arange(n) % ways for n in (ways * SHOTS, images))
    sets = generate(torch.cat([known, y]), like)
    support, pile = (
        take(sets, rows) for rows in np.split(np.arange(len(known) + images), [len(known)])
    )
    x, examples = flat(pile), (flat(support), known.numpy())
    model, peer = labelled(pipeline, support, known).refit(), plain.fit(*examples)[0]
    folder = write_images(f"pile-{images}", 1, images, (160, 120), ".jpg")
    paths, encoded = sorted(Path(folder).rglob("*.jpg")), Encoded(pipeline, sets=pile)

    def accuracy(labels: Any) -> float:
        return 100 * np.mean(np.asarray(labels) == y.numpy())

    def predicted(model: Model) -> Tensor:
        return model.score_features(pile)[0].argmax(1)

    yield (
        "suggest",
        lambda: [suggestion.index for suggestion in piles.suggest(paths, ways, encoded)],
        partial(plain.suggest, x, ways),
        lambda chosen: 100 * len(y[chosen].unique()) / ways,
    )
    given = torch.where(torch.arange(images) % WRONG_EVERY > 0, y, (y + 1) % ways)
    noisy, wrong = labelled(pipeline, pile, given), set(range(0, images, WRONG_EVERY))
    yield (
        "audit",
        lambda: [int(s.path.removeprefix("image #")) for s in piles.audit(classifier=noisy)],
        lambda: np.flatnonzero(plain.left_out(x, given.numpy()) != given.numpy()),
        lambda found: 200 * len(wrong & {*found}) / (len(wrong) + len(found)),
    )
    yield (
        "edit",
        lambda: noisy.refit().estimate.accuracy,
        lambda: 100 * plain.fit(x, given.numpy())[1],
        float,
    )
    learning = replace(model, pile=Pile([i.to_bytes(16) for i in range(images)], pile))
    yield (
        "fit --unlabelled",
        lambda: partial(predicted, learning.refit()),
        lambda: partial(plain.fit_with_pile(*examples, x)[0].predict, x),
        lambda predict: accuracy(predict()),
    )
    yield (
        "predict --transductive",
        lambda: predicted(model.configured({"transductive": True})),
        partial(plain.spread, *examples, x),
        accuracy,
    )
    yield "eval", partial(predicted, model), lambda: peer.predict_proba(x).argmax(1), accuracy

    pairs = zip(paths, y.tolist(), strict=True)
    answers = [Answer(str(path), ((label, 1.0),)) for path, label in pairs]
    yield (
        "predict --sort-into",
        lambda: piles.sort_into(answers, mkdtemp(dir=".")),
        lambda: plain.sort_into(paths, y.numpy(), Path(mkdtemp(dir="."))),
        None,
    )
    yield (
        "predict --report",
        partial(piles.write_report, "page.html", paths, answers, encoded),
        partial(plain.report, paths, y.numpy(), x, Path("plain.html")),
        None,
    )


def compare(label: str, ours: Work, peer: Work, grade: Any) -> Row:
    """Work that takes several seconds is timed once."""
    results: list[Any] = []
    once = [partial(timed, lambda work=work: results.append(work())) for work in (ours, peer)]
    times, memory = zip(*map(with_memory, once), strict=True)
    if max(times) < 3:
        again = best_times(ours, peer, seconds=0.5, least=1)
        times = tuple(map(min, times, again))
    assert grade is None or min(map(grade, results)) > MIN_GRADE, "both sides do the job"
    return row(label, times, memory)


def after_encoding() -> Iterator[Row]:
    pipeline = Pipeline.from_params({})
    like = pipeline.extractor.encode([np.zeros((32, 32, 3), np.uint8)]).sets
    for images, ways in SIZES:
        for command, *job in jobs(pipeline, like, images, ways):
            yield compare(f"`{command}`, {images:,} images", *job)
