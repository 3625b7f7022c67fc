"""Every method on the same features and episodes: the tables of docs/leaderboard.md.

    python benchmarks/leaderboard.py SETS --networks DIR --page docs/leaderboard.md

SETS comes from image_sets.py. A method that learns is trained once for each number of shots, on
three quarters of the validation sets' classes, and its epoch is chosen on the rest. No method sees
a reported class before it is tested: DIR holds, or gets, pile networks that were trained without
each dataset. Times are process CPU time on one thread.
"""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from image_sets import REPORTED, VALIDATION, encoded, fusion_extractor, held_out_network
from torch.nn.functional import adaptive_avg_pool2d

from pgfsl import create_method
from pgfsl.data import Episodes, EpisodeSpec, Features, ImageSet, load_dataset, sample_episodes
from pgfsl.data.all_way import all_way_episodes
from pgfsl.data.leaks import without_copies
from pgfsl.experiments.splits import whole_classes
from pgfsl.methods import Method, Needs, method_options
from pgfsl.training import adamw, train
from pgfsl.training.config import RunConfig
from pgfsl.training.episodic import Episodic
from pgfsl.training.evaluate import accuracies, predict, summary
from pgfsl.training.processes import Processes

GRID = 4  # patch methods get each image's patches averaged to this grid
SCHEDULE = {"epochs": 4, "train_episodes": 100, "batch_episodes": 4, "patience": 0}
SKEWABLE = [name for name in REPORTED if not name.startswith(("grocery", "omniglot"))]
NAMED = [name for name in REPORTED if not name.startswith("omniglot")]
START, END = "<!-- tables -->\n", "<!-- end of tables -->\n"


@dataclass(frozen=True)
class Row:
    name: str
    features: str = "DINOv2"
    options: dict[str, Any] = field(default_factory=dict)
    ours: bool = False

    @property
    def has_network(self) -> bool:
        return self.name in ("pilenet", "fusion")

    @property
    def label(self) -> str:
        flags = (f"--{k}" if v is True else f"--{k} {v}" for k, v in self.options.items())
        return " ".join([self.name, *flags])


INDUCTIVE = [
    *map(Row, ["protonet", "simpleshot", "whitening", "matching", "linear-probe", "relation"]),
    *map(Row, ["feat", "proker"]),
    Row("prototypeformer", ours=True),
    Row("fusion", options={"clip": "none"}, ours=True),
    *(Row(name, "patches") for name in ("dn4", "frn")),
    Row("patsiml", "patches", {"text": "none"}, ours=True),
]
NAMES = [
    *(Row(name, "CLIP") for name in ("zeroshot", "protonet", "tip-adapter", "gda", "proker")),
    Row("fusion", "CLIP", {"weighing": "evidence"}, ours=True),
    Row("fusion", "both", ours=True),
]
TRANSDUCTIVE = [
    *map(Row, ["protonet", "labelprop", "gnn", "tpn", "epnet", "egnn", "bdcspn", "laplacianshot"]),
    *map(Row, ["ptmap", "tim"]),
    *(Row("tim", options={"variant": variant}) for variant in ("alpha", "finetune")),
    Row("pilenet", "layers", ours=True),
    Row("pilenet", "layers", {"balanced": True}, ours=True),
    Row("fusion", "both", {"transductive": True}, ours=True),
]
TABLES = {  # the rows, the sets, the shots and the episodes' other settings
    "Inductive": ([*INDUCTIVE, *NAMES[1:]], REPORTED, (1, 5), {}),
    "Transductive": (TRANSDUCTIVE, REPORTED, (1, 5), {}),
    "Transductive, with skewed queries": (TRANSDUCTIVE, SKEWABLE, (1, 5), {"imbalance": 2.0}),
    "All classes at once, with names": (NAMES, NAMED, (1, 4, 16), None),
}


class Sets:
    """The image sets, and each kind of features of them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.extractor = folder, fusion_extractor("fp32")
        self.data, self.encoded, self.patches = map(cache, (self.data, self.encoded, self.patches))

    def data(self, name: str) -> ImageSet:
        return without_copies(load_dataset(self.folder / name, way="all").test)

    def encoded(self, name: str) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        sets, text = encoded(self.data(name), self.extractor)
        return {k: x.numpy() for k, x in sets.items()}, None if text is None else text.numpy()

    def patches(self, name: str) -> np.ndarray:
        extractor = self.extractor.with_needs(Needs(patches=True, crop=False))
        x = extractor.examples(self.data(name))["patches"]
        maps = x.unflatten(1, (int(x.size(1) ** 0.5), -1)).permute(0, 3, 1, 2).float()
        return adaptive_avg_pool2d(maps, GRID).flatten(2).mT.contiguous().numpy()

    def features(self, name: str, kind: str) -> Features:
        sets, text = self.encoded(name)
        if kind == "both":
            extra = {k: sets[k] for k in sets.keys() - {"global", "patches"}}
            return Features(sets["global"], sets["patches"], text, extra)
        if kind == "CLIP":
            return Features(sets["clip"], None, text, {k: sets[k] for k in ("clip", "concepts")})
        extra = {"layers": sets["layers"]} if kind == "layers" else {}
        return Features(
            sets["global"], self.patches(name) if kind == "patches" else None, None, extra
        )


def trained(row: Row, method: Method, shot: int, sets: Sets) -> Method:
    """Trains on episodes that each come from one validation set."""
    parts, data = (
        [sets.features(n, row.features) for n in VALIDATION],
        [*map(sets.data, VALIDATION)],
    )
    patches = np.concatenate([p.patches for p in parts]) if row.features == "patches" else None
    features = Features(np.concatenate([p.pooled for p in parts]), patches)
    starts = np.cumsum([0, *map(len, data)])
    held_out = [d.labels < max(5, len(d.classes) // 4) for d in data]

    def draw(count: int, seed: int, *, validation: bool, queries: int = 15) -> Episodes:
        drawn = []
        for i, (d, held) in enumerate(zip(data, held_out, strict=True)):
            rows = np.flatnonzero((held == validation) & (d.counts[d.labels] >= shot + queries))
            spec = EpisodeSpec(5, shot, queries)
            part = sample_episodes(d.labels[rows], spec, count // len(data), seed=[seed, i])
            drawn.append(vars(replace(part, images=starts[i] + rows[part.images])))
        joined = {
            k: np.concatenate([d[k] for d in drawn]) for k, v in drawn[0].items() if v is not None
        }
        return Episodes(**joined)[np.random.default_rng(seed).permutation(len(joined["ids"]))]

    def classes() -> Iterator[Any]:
        for start, d, held in zip(starts, data, held_out, strict=False):
            each = whole_classes(d)
            each = replace(each, images=each.images + start)
            yield from (features.graph(each[c]) for c in np.unique(d.labels[~held]))

    if method.prepares:
        method.prepare(classes)
    if method.learns:
        recipe = RunConfig.resolve(row.name, row.options | SCHEDULE | {"shot": shot}).recipe
        val, cpu = draw(60, 0, validation=True), Processes("cpu")
        objective = Episodic(
            method,
            features,
            lambda epoch: draw(
                recipe.train_episodes, epoch, validation=False, queries=recipe.train_queries or 15
            ),
            lambda: float(accuracies(predict([method], features, val, cpu), val).mean()),
            recipe,
            cpu,
        )
        optimizer = adamw(method.parameter_groups(), lr=recipe.lr, weight_decay=recipe.weight_decay)
        train(objective, optimizer, epochs=recipe.epochs, patience=0, folder=None, seed=0)
    return method


class Board:
    def __init__(self, sets: Sets, networks: Path, episodes: int) -> None:
        self.sets, self.networks, self.episodes = sets, networks, episodes
        self.methods: dict[Any, Method] = {}

    def method(self, row: Row, shot: int, name: str) -> Method:
        declared, options = method_options(row.name), dict(row.options)
        if row.has_network:
            options["network"] = held_out_network(name, self.sets.folder, self.networks)
        options = vars(declared.pick(declared.defaults({"shot": shot}) | options))
        key = row.name, row.features, shot, str(options)
        if key not in self.methods:
            torch.manual_seed(0)
            width = self.sets.features(name, row.features).pooled.shape[1]
            method = create_method(row.name, channels=width, **options)
            learns = method.learns or method.prepares
            self.methods[key] = trained(row, method, shot, self.sets) if learns else method
        return self.methods[key]

    def measure(self, row: Row, name: str, shots: Any, shape: dict | None) -> dict[str, Any]:
        """Returns the accuracies ``[shots, episodes]``, the time, and what the method uses."""
        data, features = self.sets.data(name), self.sets.features(name, row.features)
        scores, seconds = [], 0.0
        for shot in shots:
            if shape is None:
                episodes = all_way_episodes(data, shot, 3, [0])
            else:
                rows = np.flatnonzero(data.counts[data.labels] >= shot + 15)
                spec = EpisodeSpec(5, shot, 15, **shape)
                episodes = sample_episodes(data.labels[rows], spec, self.episodes)
                episodes = replace(episodes, images=rows[episodes.images])
            method, start = self.method(row, shot, name), time.process_time()
            labels = predict([method], features, episodes, Processes("cpu"))[0]
            seconds += time.process_time() - start
            scores.append(accuracies(labels, episodes).tolist())
        uses = {
            "N": row.features in ("CLIP", "both") and method.options.needs().text,
            "T": method.learns or method.prepares or row.has_network,
            "B": method.assumes_balance,
        }
        marks = " ".join(mark for mark, used in uses.items() if used)
        return {"scores": scores, "ms": 1e3 * seconds / np.size(scores), "marks": marks}


def cell_key(title: str, row: Row, name: str) -> str:
    return f"{title}: {row.label}, {row.features}, {name}"


def table(title: str, results: dict[str, Any]) -> str:
    rows, names, shots, _ = TABLES[title]
    means = [f"Mean, {shot}-shot" for shot in shots]
    header = ["Method", "Features", "Uses", *(n.removesuffix("-test") for n in names), *means, "ms"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        if all(cells := [results.get(cell_key(title, row, name)) for name in names]):
            scores = np.array([cell["scores"] for cell in cells])
            texts = [" / ".join(f"{x:.1f}" for x in by_shot) for by_shot in scores.mean(2)]
            texts += ["{accuracy:.1f} ± {ci95:.1f}".format(**summary(x)) for x in scores.mean(0)]
            label = f"**`{row.label}`**" if row.ours else f"`{row.label}`"
            ms = np.mean([cell["ms"] for cell in cells])
            lines.append([label, row.features, cells[0]["marks"], *texts, f"{ms:.1f}"])
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


@click.command(help=__doc__)
@click.argument("sets", type=click.Path(exists=True, path_type=Path))
@click.option("--networks", type=click.Path(path_type=Path), required=True)
@click.option("--episodes", default=100, show_default=True)
@click.option("--results", type=click.Path(path_type=Path), help="Keeps finished cells, to resume.")
@click.option("--skip", help="A regular expression for cells to leave out.")
@click.option("--page", type=click.Path(exists=True, path_type=Path), help="Gets the tables.")
def main(sets: Path, networks: Any, episodes: int, results: Any, skip: Any, page: Any) -> None:
    torch.set_num_threads(1)
    board = Board(Sets(sets), networks, episodes)
    done = json.loads(results.read_text()) if results and results.exists() else {}
    for title, (rows, names, *protocol) in TABLES.items():
        for row, name in product(rows, names):
            key = cell_key(title, row, name)
            if key not in done and not (skip and re.search(skip, key)):
                click.echo(key, err=True)
                done[key] = board.measure(row, name, *protocol)
                if results:
                    results.write_text(json.dumps(done))
    click.echo(tables := "\n".join(table(title, done) for title in TABLES))
    if page:
        before, after = page.read_text().split(START)[0], page.read_text().split(END)[1]
        page.write_text(before + START + tables + END + after)


if __name__ == "__main__":
    main()
