"""The tables of docs/fusion.md, and that on precision in docs/speed.md, as Markdown.

    python benchmarks/fusion_accuracy.py SETS --networks DIR [TABLE ...]

SETS is from image_sets.py. Each set is scored with a gate that was trained without any of its
dataset's images. Those that DIR lacks are trained first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from image_sets import REPORTED, encoded, fusion_extractor, held_out_network
from pile_accuracy import line, summary
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl import create_method
from pgfsl.data import load_dataset
from pgfsl.data.mosaics import as_mosaics
from pgfsl.methods import Method

MOSAICS = "mini-test-mosaics", "grocery-test-mosaics"
Sets = dict[str, Tensor]


@dataclass(frozen=True)
class Episode:
    support: Sets
    y: Tensor
    text: Tensor | None
    query: Sets

    def without(self, *names: str) -> "Episode":
        sets = (
            {k: x for k, x in own.items() if k not in names} for own in (self.support, self.query)
        )
        return replace(self, **dict(zip(("support", "query"), sets, strict=True)))

    def only(self, name: str) -> "Episode":
        return Episode({"global": self.support[name]}, self.y, None, {"global": self.query[name]})

    def logits(self, method: Method) -> Tensor:
        return method.fit_features(self.support, self.y, self.text)(self.query)


Variants = dict[str, Callable[[Episode], Tensor]]


class Task:
    """A set's features, and fusion with a gate that has not seen it."""

    def __init__(self, name: str, sets: Path, networks: Path, precision: str = "auto") -> None:
        source, is_mosaics = name.removesuffix("-mosaics"), name in MOSAICS
        data = load_dataset(sets / source, way="all", max_per_class=16 if is_mosaics else None)
        images = (as_mosaics(data) if is_mosaics else data).test
        self.sets, self.text = encoded(images, fusion_extractor(precision))
        self.members = [np.flatnonzero(images.labels == c) for c in range(len(images.classes))]
        network = held_out_network(source, sets, networks)
        self.fusion = create_method("fusion", channels=0, network=network)
        self.fixed = create_method("fusion", channels=0, weighing="fixed")

    def scores(self, variants: Variants, ways: int, shots: int, queries: int, count: int) -> Any:
        """Each variant's accuracy on the same episodes, and the last one's calibration error."""
        rng = np.random.default_rng([ways, shots])
        answers: dict[str, list[Tensor]] = {label: [] for label in variants}
        for _ in range(count):
            classes = rng.permutation(len(self.members))[:ways]
            rows = [rng.permutation(self.members[c]) for c in classes]
            parts = [own[:shots] for own in rows], [own[shots:][:queries] for own in rows]
            y, true = (torch.repeat_interleave(torch.tensor([*map(len, part)])) for part in parts)
            support, query = (
                {k: x[np.concatenate(p)] for k, x in self.sets.items()} for p in parts
            )
            episode = Episode(support, y, None if self.text is None else self.text[classes], query)
            for label, variant in variants.items():
                confidence, answer = variant(episode).softmax(1).max(1)
                answers[label].append(torch.stack([confidence, answer == true], 1))
        return summary(answers)


def regression(name: str) -> Callable[[Episode], Tensor]:
    def logits(episode: Episode) -> Tensor:
        support, query = (
            normalize(sets[name]).numpy() for sets in (episode.support, episode.query)
        )
        fitted = LogisticRegression(C=10, max_iter=1000).fit(support, episode.y.numpy())
        return torch.from_numpy(fitted.decision_function(query)).float()

    return logits


def prototypes(name: str) -> Callable[[Episode], Tensor]:
    method = create_method("protonet", channels=0)
    return lambda episode: episode.only(name).logits(method)


def names(task: Task, shots: int) -> dict[str, float]:
    """Five ways, with true, absent and wrong names."""

    def renamed(change: Callable[[Tensor], Tensor | None]) -> Callable[[Episode], Tensor]:
        return lambda e: replace(e, text=change(e.text)).logits(task.fusion)

    variants = {"Prototypes, DINOv2": prototypes("global"), "Prototypes, CLIP": prototypes("clip")}
    variants["Fusion, `--no-names`"] = renamed(lambda text: None)
    if task.text is not None:
        variants["The names alone"] = lambda e: e.query["clip"] @ e.text.T
        variants["Fusion"] = renamed(lambda text: text)
        variants["Fusion, shuffled names"] = renamed(lambda text: text[torch.randperm(len(text))])
    scores = task.scores(variants, 5, shots, 15, 400)
    return {label: scores[label] for label in variants}


def sources(task: Task, shots: int) -> dict[str, float]:
    """Up to ten ways, with each source taken away."""
    variants: Variants = {
        "Regression, DINOv2": regression("global"),
        "Regression, CLIP": regression("clip"),
        "Fixed weights": lambda e: e.logits(task.fixed),
        "No layers": lambda e: e.without("layers", "clip_layers").logits(task.fusion),
        "No patches": lambda e: e.without("patches").logits(task.fusion),
        "No names": lambda e: replace(e, text=None).logits(task.fusion),
        "Fusion": lambda e: e.logits(task.fusion),
    }
    return task.scores(variants, 10, shots, 12, 200 if shots == 1 else 80)


def precision(tasks: list[Task], shots: int) -> dict[str, float]:
    """All classes at once: the points that the first task's precision gains on the second's."""
    variants = {"Prototypes, DINOv2": prototypes("global"), "Prototypes, CLIP": prototypes("clip")}
    variants["Fusion"] = lambda e: e.logits(tasks[0].fusion)
    low, high = (task.scores(variants, len(task.members), shots, 60, 20) for task in tasks)
    return {label: low[label] - high[label] for label in variants}


def table(results: dict[str, list[dict[str, float]]], digits: int = 1) -> Iterator[str]:
    columns = list(next(iter(results.values()))[0])
    yield from (line("", *columns), line(*["---"] * (len(columns) + 1)))
    for name, cells in results.items():
        texts = (
            " / ".join(f"{c[key]:.{3 if 'error' in key else digits}f}" for c in cells if key in c)
            for key in columns
        )
        yield line(name.replace("-test", "").replace("-", " "), *texts)


@click.command(help=__doc__)
@click.argument("sets", type=click.Path(exists=True, path_type=Path))
@click.argument("tables", nargs=-1, type=click.Choice(["names", "sources", "precision"]))
@click.option("--networks", type=click.Path(path_type=Path), required=True)
@torch.no_grad()
def main(sets: Path, tables: tuple[str, ...], networks: Path) -> None:
    def both(name: str) -> list[Task]:
        return [Task(name, sets, networks, precision) for precision in ("int8", "fp32")]

    def one(name: str) -> Task:
        return Task(name, sets, networks)

    plans: Any = {
        "names": (names, one, REPORTED[:4], (1, 5), 1),
        "sources": (sources, one, (*REPORTED, *MOSAICS), (1, 4), 1),
        "precision": (precision, both, REPORTED, (1, 4), 2),
    }
    for work, load, chosen, shots, digits in (plans[name] for name in tables or plans):
        torch.manual_seed(0)
        tasks = zip(chosen, map(load, chosen), strict=True)
        results = {name: [work(task, k) for k in shots] for name, task in tasks}
        print(*table(results, digits), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
