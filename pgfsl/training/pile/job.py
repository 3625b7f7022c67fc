"""``pgfsl train-pilenet`` as a function."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import nll_loss, one_hot
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from pgfsl.data import ImageSet, load_dataset
from pgfsl.data.mosaics import MIN_CLASSES, mosaics_of
from pgfsl.encoders import Extractor
from pgfsl.errors import InputError
from pgfsl.files import check_output
from pgfsl.graph.schema import UNKNOWN
from pgfsl.methods import Method, create_method
from pgfsl.methods.pile import KIND, VERSION, network_file
from pgfsl.methods.pile_views import pile_graphs
from pgfsl.methods.registry import DEFAULT_METHOD
from pgfsl.nn.evidence import ViewGraphs
from pgfsl.nn.pile_network import PileNetwork
from pgfsl.tensor_files import write_tensors
from pgfsl.training.loop import train
from pgfsl.training.objective import Means, Objective
from pgfsl.training.pile.config import PileRecipe
from pgfsl.training.pile.gate import GateObjective
from pgfsl.training.pile.sampling import Encoded, Sample, draw_sample
from pgfsl.training.processes import Processes
from pgfsl.training.seeds import seeded

EPISODES_PER_UPDATE = 2
EPISODES_PER_GATE_STEP, GATE_LR = 14, 0.03  # so the options that shorten one shorten both
MOSAIC_CLASSES = 18  # of which a third become fillers
SUPPORTS_PER_SAMPLE, LIVE_SAMPLES = 5, 12  # graphs cost more than an episode, so they are shared
EARLY_ROUNDS, HARM = 0.3, 0.5  # weights of the earlier rounds' loss, and of a loss above the start
Episode = tuple[Sample, ViewGraphs, Tensor, np.ndarray]  # with the views' kinds and the support


class PileObjective(Objective):
    """The cross-entropy after the network, as a share of that of the ``first`` answers."""

    def __init__(self, datasets: list[Encoded], first: Method, recipe: PileRecipe) -> None:
        super().__init__(max(1, recipe.train_episodes // EPISODES_PER_UPDATE))
        self.datasets, self.fit_support, self.recipe = datasets, first.fit_features, recipe
        self.network = PileNetwork()

    def batches(self, epoch: int) -> Iterator[list[Episode]]:
        rng = np.random.default_rng([self.recipe.seed, epoch])
        live: list[tuple[Sample, ViewGraphs, Tensor]] = []
        batch: list[Episode] = []
        for i in range(self.steps_per_epoch * EPISODES_PER_UPDATE):
            if i % SUPPORTS_PER_SAMPLE == 0:
                sample = draw_sample(self.datasets, self.recipe.max_pile, rng)
                live = [*live[1 - LIVE_SAMPLES :], (sample, *pile_graphs(sample.sets))]
            sample, graphs, kinds = live[rng.integers(len(live))]
            sample = sample if rng.random() < 0.6 else replace(sample, text=None)
            batch.append((sample, graphs, kinds, sample.draw_support(rng)))
            if len(batch) == EPISODES_PER_UPDATE:
                yield batch
                batch = []

    def split(self, batch: list[Episode], processes: Processes) -> list[tuple[Episode, float]]:
        return [(episode, 1 / len(batch)) for episode in processes.share(batch)]

    def forward(self, batch: Episode, epoch: int) -> Means:
        sample, graphs, kinds, support = batch
        y, targets = sample.labels[support], sample.labels.clone()
        targets[support] = UNKNOWN
        labels = torch.zeros(len(targets), len(sample.shots))
        labels[support] = one_hot(y).float()
        head = self.fit_support({k: x[support] for k, x in sample.sets.items()}, y, sample.text)
        logits = head(sample.sets)
        rounds, _ = self.network(logits, labels, graphs, kinds)
        start, *early, last = (nll_loss(z, targets) for z in (logits.log_softmax(1), *rounds))
        loss = last + EARLY_ROUNDS * torch.stack(early).mean() + HARM * (last - start).relu()
        count = (targets != UNKNOWN).sum()
        loss = loss / (start + 0.25) * count / (count + 10)  # a tiny pile's loss is mostly noise
        return {"loss": loss, "loss_ratio": (last + 0.05) / (start + 0.05)}

    def before_update(self, optimizer: Optimizer, step: int) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)


def train_pile_network(datasets: Sequence[Any], out: str | Path, **settings: Any) -> dict[str, Any]:
    """Trains fusion's gate and then the pile network, from the start and on the CPU.

    Args:
        datasets: Each is anything that `pgfsl.data.load_dataset` takes. Of one with a class split
            of its own, the test classes are left out.
        out: The file to write, for the ``network`` option.
        **settings: The options of ``pgfsl train-pilenet``, with underscores.

    Returns:
        What ``--json`` prints: the file, each dataset's size, and the history.
    """
    recipe, out = PileRecipe(**settings), Path(out).expanduser()
    check_output(out, KIND)
    sets = [part for data in datasets for part in _training_classes(data, recipe)]
    first: Any = create_method(DEFAULT_METHOD, channels=0, clip=recipe.clip)
    given: Any = {"backbone": recipe.backbone, "image_size": recipe.image_size}
    given = {key: value for key, value in given.items() if value is not None}
    usual = first.options.defaults(given)
    given = {key: usual[key] for key in ("backbone", "image_size") if key in usual} | given
    extractor = Extractor(first.options.needs(), **given)
    encoded = [_encoded(data, extractor) for _, data in sets]
    cluttered = filter(None, (_mosaics(data, recipe.mosaics) for _, data in sets))
    mosaics = [_encoded(data, extractor) for data in cluttered]
    del extractor

    steps = max(1, recipe.epochs * recipe.train_episodes // EPISODES_PER_GATE_STEP)
    gate = GateObjective(encoded, mosaics, steps, recipe.seed)
    _fit(gate, torch.optim.Adam(gate.parameters(), GATE_LR), 1, recipe.seed)
    first.gate.load_state_dict(gate.gate.state_dict())

    with seeded(recipe.seed):
        objective = PileObjective(encoded, first, recipe)
    optimizer = torch.optim.AdamW(
        objective.parameters(), recipe.lr, (0.9, 0.98), 1e-8, 0.02, fused=True
    )
    history = _fit(objective, optimizer, recipe.epochs, recipe.seed)
    sizes = [{"name": name, "classes": len(d.classes), "images": len(d)} for name, d in sets]
    kept = {key: value for key, value in asdict(recipe).items() if key not in ("backbone", "clip")}
    header = {"data": sizes, "settings": kept}
    weights = network_file(objective.network, gate.gate).state_dict()
    write_tensors(out, weights, header, kind=KIND, version=VERSION)
    return {"file": str(out), "data": sizes, "history": history}


def _fit(objective: Objective, optimizer: Optimizer, epochs: int, seed: int) -> Any:
    steps, lr = max(epochs * objective.steps_per_epoch, 20), optimizer.defaults["lr"]
    schedule = OneCycleLR(optimizer, lr, steps, pct_start=0.1, cycle_momentum=False)
    return train(objective, optimizer, epochs=epochs, scheduler=schedule, seed=seed)


def _encoded(data: ImageSet, extractor: Extractor) -> Encoded:
    names = data.names if extractor.needs.text else None
    text = torch.from_numpy(extractor.text(names)) if names else None
    return Encoded(extractor.examples(data), data.labels, data.classes, text)


def _mosaics(data: ImageSet, count: int) -> ImageSet | None:
    """About ``count`` mosaics, if the pictures have classes to spare as fillers."""
    classes = np.linspace(0, len(data.classes) - 1, MOSAIC_CLASSES).round()
    if len(data.classes) < MIN_CLASSES or not data.images.has_pixels:
        return None
    each, rows = count // (2 * len(set(classes)) // 3), np.zeros(len(data), bool)
    for label in classes:
        rows[np.flatnonzero(data.labels == label)[:each]] = True
    if each < 2:
        return None
    mosaics = mosaics_of(data.subset(rows), 0)[0]
    mosaics = mosaics.subset((mosaics.counts > 1)[mosaics.labels])
    return mosaics if len(mosaics.classes) > 1 else None


def _training_classes(data: Any, recipe: PileRecipe) -> list[tuple[str, ImageSet]]:
    """A dataset's parts that may be trained on, without classes of a single image."""
    dataset = load_dataset(data, way="all", max_per_class=recipe.max_per_class)
    parts = [part for part in (dataset.train, dataset.val) if len(part)] or [dataset.test]
    parts = [part.subset((part.counts > 1)[part.labels]) for part in parts]
    if not (parts := [part for part in parts if len(part.classes) > 1]):
        raise InputError(f"{dataset.name} needs two classes of at least two images.")
    return [(dataset.name, part) for part in parts]
