"""The tables of docs/classifier.md and docs/piles.md, as Markdown.

    python benchmarks/classifier_accuracy.py SETS [--networks DIR] [--validation] [TABLE ...]

SETS is the folder that image_sets.py makes. With --networks, each set is scored with a graph
network that was not trained on it, as in pile_accuracy.py. The table "audit" needs cleanlab.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
import torch
from image_sets import REPORTED, VALIDATION, encoded, held_out_network
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torch import Tensor

from pgfsl.classifier.answers import MIN_SCORE
from pgfsl.classifier.examples import Example, Examples, take
from pgfsl.classifier.inference import label_sets_for
from pgfsl.classifier.model import Model
from pgfsl.classifier.novelty import Novelty
from pgfsl.classifier.pipeline import Pipeline, Sets
from pgfsl.classifier.unlabelled import Pile
from pgfsl.data import load_dataset
from pgfsl.methods.heads import embed
from pgfsl.piles import audit
from pgfsl.piles.choosing import choose

Rows = Iterator[tuple[str, float]]  # a table's row, and one draw's value for it


@dataclass
class Task:
    """A set's features, and an empty classifier that has read its class names."""

    sets: Sets
    y: Tensor
    empty: Model
    foreign: Sets  # images of another set

    @property
    def ways(self) -> int:
        return int(self.y.max()) + 1

    def draw(self, classes: Tensor, shots: int) -> tuple[Tensor, Tensor]:
        """The rows of that many examples of each class, and of its other images."""
        order = torch.randperm(len(self.y))
        groups = [order[self.y[order] == c] for c in classes]
        return torch.cat([g[:shots] for g in groups]), torch.cat([g[shots:] for g in groups])

    def given(self, sets: Sets, y: Tensor) -> Model:
        rows = [Example(label, str(i), str(i)) for i, label in enumerate(y.tolist())]
        return replace(self.empty, examples=Examples(rows, sets))

    def fit(self, rows: Tensor) -> Model:
        return self.given(take(self.sets, rows), self.y[rows]).refit()

    def right(self, model: Model, rows: Tensor) -> Tensor:
        logits, _ = model.score_features(take(self.sets, rows))
        return (torch.tensor(model.classes)[logits.argmax(1)] == self.y[rows]).float()


def together(model: Model) -> Model:
    return model.configured({"transductive": True})


def calibration_error(logits: Tensor, y: Tensor) -> float:
    confidence, given = logits.softmax(1).max(1)
    gaps = torch.zeros(16).index_add_(
        0, (15 * confidence).long(), confidence - (given == y).float()
    )
    return float(gaps.abs().sum() / len(y))


def probabilities_table(task: Task) -> Rows:
    for shots in (1, 5):
        examples, queries = task.draw(torch.arange(task.ways), shots)
        model = task.fit(examples)
        logits, _ = model.score_features(take(task.sets, queries))
        accuracy = 100 * task.right(model, queries).mean()
        yield f"{shots}-shot accuracy, %", accuracy
        yield f"{shots}-shot calibration error, %", 100 * calibration_error(logits, task.y[queries])
        if interval := model.estimate.interval:
            yield (
                "The estimate's interval holds it, %",
                100 * (interval[0] <= accuracy <= interval[1]),
            )


def coverage_table(task: Task) -> Rows:
    for shots in (4, 8):
        examples, queries = task.draw(torch.arange(task.ways), shots)
        models = {"": (model := task.fit(examples), queries)}
        if shots == 4:
            pile, new = queries[::2], queries[1::2]
            learned = replace(model, pile=Pile([b""] * len(pile), take(task.sets, pile))).refit()
            models |= {", `--transductive`": (together(model), queries)}
            models |= {", `--unlabelled`, new images": (learned, new)}
        for name, (model, rows) in models.items():
            logits, _ = model.score_features(take(task.sets, rows))
            sets = label_sets_for(model, logits, model.head[1])(logits.double().log_softmax(1), 0.9)
            covered = sets[torch.arange(len(rows)), task.y[rows]]
            yield f"{shots} shots{name}: covered, %", 100 * covered.float().mean()
            if not name:
                yield f"{shots} shots: labels per 100 sets", 100 * sets.sum(1).float().mean()


def rejection_table(task: Task) -> Rows:
    """Up to 5 classes, and as many others as strangers. The junk is an image of another set.

    The class named "other" has images of any classes but its own. The unnamed one is of further
    classes than the strangers', so small sets lack it.
    """
    x, ways = embed(task.sets), min(5, task.ways // 2)
    for _ in range(10):
        classes = torch.randperm(task.ways)
        examples, queries = task.draw(classes[:ways], 5)
        spare, others = task.draw(classes[ways:], 2)
        strangers = others[torch.isin(task.y[others], classes[ways : 2 * ways])]
        y = torch.arange(ways).repeat_interleave(5)
        junk = embed(take(task.foreign, torch.randint(len(task.foreign["global"]), (1,))))
        extras = {
            "5 shots": (x[:0], 0, []),
            "With one junk example": (junk, 0, []),
            'With a class "other"': (x[spare[torch.randperm(len(spare))[:5]]], ways, ["other"]),
        }
        if task.ways >= 15:
            extras["With an unnamed class of odds and ends"] = x[spare[-10::2]], ways, [ways]
        fitted = {"1 shot": Novelty.fit(x[examples[::5]], y[::5], range(ways))[0]}
        for name, (more, label, new) in extras.items():
            given = torch.cat([x[examples], more]), torch.cat([y, y.new_full([len(more)], label)])
            fitted[name] = Novelty.fit(*given, [*range(ways), *new])[0]
        for name, novelty in fitted.items():
            near, far = novelty(x[queries]), novelty(x[strangers])
            yield f"{name}: AUROC, %", 100 * (near[:, None] < far).float().mean()
            yield f"{name}: own images kept, %", 100 * (near <= 1).float().mean()
            yield f"{name}: strangers marked, %", 100 * (far > 1).float().mean()


def names_table(task: Task) -> Rows:
    if not task.empty.descriptions:
        return
    classes, everything = torch.randperm(task.ways), list(range(task.ways))
    examples, queries = task.draw(classes, 4)
    half = examples[: 4 * (task.ways // 2)]
    for name, model in {
        "Names alone": task.empty,
        "4 photos for half of the classes": task.given(take(task.sets, half), task.y[half]),
        "4 photos for every class": task.given(take(task.sets, examples), task.y[examples]),
    }.items():
        yield name, 100 * task.right(replace(model, name_only=everything).refit(), queries).mean()


def suggest_table(task: Task) -> Rows:
    """The pile is a random 80% of the set. A class that gets no label counts as wrong."""
    pile = torch.randperm(len(task.y))[: int(0.8 * len(task.y))]
    sets = take(task.sets, pile)
    x, (chosen, _) = embed(sets), choose(sets, 8 * task.ways)
    for per_class in (1, 2, 4, 8):
        n = per_class * task.ways
        centres = KMeans(n, n_init=3, random_state=0).fit(x).cluster_centers_
        for name, rows in {
            "random": torch.arange(n),
            "k-means medoids": torch.cdist(torch.from_numpy(centres).float(), x).argmin(1).unique(),
            "`suggest`": chosen[:n],
        }.items():
            rest, model = pile[~torch.isin(pile, pile[rows])], task.fit(pile[rows])
            models = {"": model, ", `--transductive`": together(model)}
            for mode in list(models)[: 1 + (name == "`suggest`" or per_class == 1)]:
                errors = (1 - task.right(models[mode], rest)).sum() / len(pile)
                yield f"{per_class} per class: {name}{mode}", 100 * (1 - errors)
            if name == "`suggest`" and per_class == 1:
                logits, strangeness = together(model).score_features(take(task.sets, rest))
                scores, given = logits.softmax(1).max(1)
                kept = (scores >= MIN_SCORE) & (strangeness <= 1)
                right = torch.tensor(model.classes)[given] == task.y[rest]
                yield "The same, sorted: unfamiliar", 100 * (strangeness > 1).float().mean()
                yield "The same, sorted: in a class folder", 100 * kept.float().mean()
                yield "The same, sorted: right among those", 100 * right[kept].float().mean()


def audit_table(task: Task) -> Rows:
    """20 images per class, of which a tenth get another class's label at random."""
    from cleanlab.filter import find_label_issues

    rows, _ = task.draw(torch.arange(task.ways), 20)
    wrong = torch.randperm(len(rows)) < len(rows) // 10
    y = (task.y[rows] + wrong * torch.randint(1, task.ways, wrong.shape)) % task.ways
    sets = take(task.sets, rows)
    found = {"`audit`": torch.zeros_like(wrong)}
    found["`audit`"][[int(suspect.path) for suspect in audit(classifier=task.given(sets, y))]] = (
        True
    )
    for c in (10, 100):
        learner = LogisticRegression(C=c, max_iter=300)
        p = cross_val_predict(learner, embed(sets).numpy(), y.numpy(), method="predict_proba")
        found[f"cleanlab, C = {c}"] = torch.from_numpy(find_label_issues(y.numpy(), p, n_jobs=1))
    for name, flagged in found.items():
        yield f"Precision: {name}", 100 * wrong[flagged].float().mean()
    for name, flagged in found.items():
        yield f"Recall: {name}", 100 * flagged[wrong].float().mean()


TABLES: dict[str, Callable[[Task], Rows]] = {
    "probabilities": probabilities_table,
    "coverage": coverage_table,
    "rejection": rejection_table,
    "names": names_table,
    "suggest": suggest_table,
    "audit": audit_table,
}


def load_tasks(root: Path, names: tuple[str, ...], networks: Path | None) -> dict[str, Task]:
    tasks = {}
    for name in names:
        options = {"network": held_out_network(name, root, networks)} if networks else {}
        empty = Model(Pipeline.from_params({"options": options}))
        data = load_dataset(root / name, way="all").test
        sets, text = encoded(data, empty.pipeline.extractor)
        model = empty
        if text is not None and data.names:
            descriptions = {c: [words] for c, words in enumerate(data.names)}
            embeddings = dict(zip(data.names, text, strict=True))
            model = replace(empty, descriptions=descriptions, embeddings=embeddings)
        tasks[name] = Task(sets, torch.from_numpy(data.labels), model, {})
    for task, other in zip(tasks.values(), [*names[2:], *names[:2]], strict=True):
        task.foreign = tasks[other].sets
    return tasks


@click.command(help=__doc__)
@click.argument("root", metavar="SETS", type=click.Path(exists=True, path_type=Path))
@click.argument("tables", nargs=-1, type=click.Choice(list(TABLES)))
@click.option("--networks", type=click.Path(path_type=Path))
@click.option("--validation", is_flag=True, help="Use the sets that designs were chosen on.")
@click.option("--draws", default=3, help="At 30 classes or more; smaller sets get more draws.")
@torch.no_grad()
def main(
    root: Path, tables: tuple[str, ...], networks: Path | None, validation: bool, draws: int
) -> None:
    warnings.filterwarnings("ignore", module="cleanlab")
    tasks = load_tasks(root, VALIDATION if validation else REPORTED, networks)
    for table in tables or TABLES:
        values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, task in tasks.items():
            torch.manual_seed(0)
            for _ in range(draws * max(1, 30 // task.ways)):
                for row, value in TABLES[table](task):
                    values[row][name].append(float(value))
        lines = [["", *(name.removesuffix("-test") for name in tasks)], ["---"] * (len(tasks) + 1)]
        for row, cells in values.items():
            lines.append([row, *(f"{np.mean(cells[n]):.1f}" if n in cells else "" for n in tasks)])
        click.echo("".join(f"| {' | '.join(line)} |\n" for line in lines))


if __name__ == "__main__":
    main()
