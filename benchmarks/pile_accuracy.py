"""The tables of docs/pilenet.md: all classes at once, with a pile of unlabelled images.

    python benchmarks/pile_accuracy.py SETS --networks DIR [--split val] [TABLE ...]

SETS is from image_sets.py. Each set is scored with a network that was trained without any of its
dataset's images. Those that DIR lacks are trained first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch
from image_sets import REPORTED, VALIDATION, encoded, fusion_extractor, held_out_network
from torch import Tensor

from pgfsl import create_method
from pgfsl.data import load_dataset
from pgfsl.encoders import Extractor
from pgfsl.methods import Needs

WEAK = "resnet18", 64
SHOTS, DRAWS = (1, 4), 5
Sets = dict[str, Tensor]


@dataclass
class Task:
    """A set's features, and the methods to compare on them."""

    sets: Sets
    labels: np.ndarray
    text: Tensor | None
    network: str

    def __post_init__(self) -> None:
        own = {"channels": 0, "network": self.network}
        self.methods = {
            "Inductive": create_method("fusion", **own),
            "Label propagation": create_method("labelprop", channels=0),
            "Voting": create_method("fusion", transductive=True, propagation="voting", **own),
            "Network": create_method("fusion", transductive=True, **own),
        }

    def rows(self, rows: np.ndarray) -> Sets:
        return {name: x[rows] for name, x in self.sets.items()}

    def episode(self, kind: str | int, shots: int, draw: int) -> tuple[np.ndarray, ...]:
        """The classes, the support, and the pile."""
        rng = np.random.default_rng([shots, draw])
        classes = rng.permutation(self.labels.max() + 1)
        rows = [rng.permutation(np.flatnonzero(self.labels == c)) for c in classes]
        shares = np.ones(len(rows))
        if kind == "skewed":  # from all of a class's images down to a tenth, and a quarter has none
            present = len(rows) - round(len(rows) / 4)
            shares = np.r_[np.geomspace(1, 0.1, present), np.zeros(len(rows) - present)]
        pile = [
            own[shots:][: round(f * (len(own) - shots))]
            for own, f in zip(rows, shares, strict=True)
        ]
        pile = rng.permutation(np.concatenate(pile))[: kind if isinstance(kind, int) else None]
        if kind == "copies":  # a third of the pile repeats a twentieth of it
            pile = np.r_[pile, np.repeat(pile[: len(pile) // 20], 10)]
        ways = len(classes) // 2 if kind == "strangers" else len(classes)
        return classes[:ways], np.concatenate([own[:shots] for own in rows[:ways]]), pile

    def head(self, method: str, classes: np.ndarray, support: np.ndarray, pile: Sets | None = None):
        y = torch.arange(len(classes)).repeat_interleave(len(support) // len(classes))
        text = None if self.text is None else self.text[classes]
        return self.methods[method].fit_features(self.rows(support), y, text, pile)

    def cell(self, kind: str | int, shots: int, methods: list[str]) -> dict[str, float]:
        """Each method's accuracy over all draws, and the last one's calibration error."""
        draws = max(DRAWS, min(400, 800 // kind)) if isinstance(kind, int) else DRAWS
        answers: dict[str, list[Tensor]] = {method: [] for method in methods}
        for draw in range(draws):
            classes, support, pile = self.episode(kind, shots, draw)
            for method in methods:
                p = self.head(method, classes, support)(self.rows(pile)).softmax(1)
                answers[method].append(self.judged(p, classes, pile))
        return summary(answers)

    def outside(self, kind: str, shots: int) -> dict[str, float]:
        """On a third of the pile: when it is in the pile, and when the rest alone was learned."""
        answers: dict[str, list[Tensor]] = {"Inductive": [], "Inside": [], "Outside": []}
        for draw in range(DRAWS):
            classes, support, pile = self.episode(kind, shots, draw)
            new, rest = pile[: len(pile) // 3], pile[len(pile) // 3 :]
            logits = (
                self.head("Inductive", classes, support)(self.rows(new)),
                self.head("Network", classes, support)(self.rows(pile))[: len(new)],
                self.head("Inductive", classes, support, self.rows(rest))(self.rows(new)),
            )
            for found, z in zip(answers.values(), logits, strict=True):
                found.append(self.judged(z.softmax(1), classes, new))
        return summary(answers)

    def judged(self, probabilities: Tensor, classes: np.ndarray, rows: np.ndarray) -> Tensor:
        """Each answer's confidence and whether it is right, for the images of known classes."""
        confidence, answer = probabilities.max(1)
        right = torch.from_numpy(classes[answer.numpy()] == self.labels[rows])
        return torch.stack([confidence, right], 1)[np.isin(self.labels[rows], classes)]


def summary(answers: dict[str, list[Tensor]]) -> dict[str, float]:
    joined = {method: torch.cat(parts).T for method, parts in answers.items()}
    confidence, right = [*joined.values()][-1]
    gaps = torch.zeros(15).index_add(0, (15 * confidence).long().clamp(max=14), confidence - right)
    accuracies = {method: 100 * float(rows[1].mean()) for method, rows in joined.items()}
    return accuracies | {"Calibration error": float(gaps.abs().sum()) / len(right)}


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def by_shots(cells: list[dict[str, float]], key: str) -> str:
    return " / ".join(f"{cell[key]:.{3 if 'error' in key else 1}f}" for cell in cells)


def table(title: str, results: dict[str, list[dict[str, float]]]) -> Iterator[str]:
    """A row per set, and the mean of the sets' ratios of errors to the inductive ones."""
    columns = list(next(iter(results.values()))[0])
    yield from (line(title, *columns), line(*["---"] * (len(columns) + 1)))
    for name, cells in results.items():
        yield line(name, *(by_shots(cells, key) for key in columns))
    errors = 100 - np.array([[[c[k] for k in columns[:-1]] for c in cs] for cs in results.values()])
    ratios = (errors / errors[..., :1]).mean(0).T
    yield line("Errors, as a share", *(" / ".join(f"{r:.2f}" for r in row) for row in ratios), "")


@click.command(help=__doc__)
@click.argument("sets", type=click.Path(exists=True, path_type=Path))
@click.argument("tables", nargs=-1, type=click.Choice(["main", "outside", "harm"]))
@click.option("--networks", type=click.Path(path_type=Path), required=True)
@click.option("--split", type=click.Choice(["test", "val"]), default="test")
@torch.no_grad()
def main(sets: Path, tables: tuple[str, ...], networks: Path, split: str) -> None:
    names, tables = (
        REPORTED if split == "test" else VALIDATION,
        tables or ("main", "outside", "harm"),
    )
    files = {name: held_out_network(name, sets, networks) for name in names}
    data = {name: load_dataset(sets / name, way="all").test for name in names}

    def tasks(extractor: Extractor) -> dict[str, Task]:
        features = {name: encoded(images, extractor) for name, images in data.items()}
        return {n: Task(x, data[n].labels, text, files[n]) for n, (x, text) in features.items()}

    def show(title: str, work: object, of: dict[str, Task]) -> None:
        results = {name: [work(task, shots) for shots in SHOTS] for name, task in of.items()}
        print(*table(title, results), "", sep="\n", flush=True)

    usual, pair = tasks(fusion_extractor()), ["Inductive", "Network"]
    for kind in ("even", "skewed") if "main" in tables else ():
        show(kind, lambda task, shots, kind=kind: task.cell(kind, shots, [*task.methods]), usual)
    for kind in ("even", "skewed") if "outside" in tables else ():
        show(f"{kind}, new images", lambda task, shots, kind=kind: task.outside(kind, shots), usual)
    if "harm" in tables:
        for kind in (10, 50, "strangers", "copies"):
            show(str(kind), lambda task, shots, kind=kind: task.cell(kind, shots, pair), usual)
        weak = tasks(Extractor(Needs(crop=False), *WEAK))
        for kind in ("even", "skewed"):
            show(f"weak, {kind}", lambda task, shots, kind=kind: task.cell(kind, shots, pair), weak)


if __name__ == "__main__":
    main()
