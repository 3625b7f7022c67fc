"""Training a method on episodes."""

import math
from collections.abc import Callable, Iterator
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim.lr_scheduler import CosineAnnealingLR

from pgfsl.data import Episodes, Features
from pgfsl.methods import Method
from pgfsl.training.checkpoint import History
from pgfsl.training.config import Recipe
from pgfsl.training.loop import adamw, train
from pgfsl.training.objective import Objective
from pgfsl.training.processes import Processes

Part = tuple[Episodes, Features]  # episodes that make one graph, and the features to build it from


class Update(NamedTuple):
    """One batch: its number of episodes over all processes, and this process's parts of it."""

    size: int
    parts: Iterator[Part]


class Episodic(Objective):
    """A method's own loss on batches of episodes.

    Args:
        method: What is trained.
        features: Of the training items.
        episodes: Gives the episodes of an epoch, counted from 1.
        accuracy: Gives the validation accuracy of the present weights, or None.
        recipe: The numbers of epochs and episodes, and the optimizer's settings.
        processes: Those that share each batch.
        backbone: Is trained too, if ``features`` run through it.
        explicit_edges: Whether the method takes its explicit route.
    """

    def __init__(
        self,
        method: Method,
        features: Features,
        episodes: Callable[[int], Episodes],
        accuracy: Callable[[], float | None],
        recipe: Recipe,
        processes: Processes,
        *,
        backbone: Module | None = None,
        explicit_edges: bool = False,
    ) -> None:
        super().__init__(math.ceil(recipe.train_episodes / recipe.batch_episodes))
        self.method, self.backbone, self.features = method, backbone, features
        self.episodes, self.accuracy, self.recipe = episodes, accuracy, recipe
        self.processes, self.explicit_edges = processes, explicit_edges
        self.advice = f"Try a lower --lr{'' if backbone is None else ' or --backbone-lr'}."

    def batches(self, epoch: int) -> Iterator[Update]:
        drawn, size = self.episodes(epoch), self.recipe.batch_episodes
        batches = (drawn[start : start + size] for start in range(0, len(drawn), size))
        planned, announced = tee((len(batch), self._parts(batch)) for batch in batches)
        features = self.features.ahead(part for _, parts in announced for part in parts)
        return (Update(count, zip(parts, features, strict=False)) for count, parts in planned)

    def _parts(self, batch: Episodes) -> list[Episodes]:
        """This process's share of a batch, as many episodes at once as memory allows."""
        size = 1 if self.explicit_edges else self.features.batch_size(batch, self.processes.device)
        mine = self.processes.share(range(len(batch)))
        return [batch[mine[i : i + size]].shuffled()[0] for i in range(0, len(mine), size)]

    def split(self, batch: Update, processes: Processes) -> Iterator[tuple[Part, float]]:
        return ((part, len(part[0]) / batch.size) for part in batch.parts)

    def batch_weight(self, batch: Update) -> float:
        return batch.size

    def forward(self, batch: Part, epoch: int) -> Tensor:
        episodes, features = batch
        graph = features.graph(episodes, self.processes.device)
        return self.method.loss(self.method.with_edges(graph) if self.explicit_edges else graph)

    def validate(self) -> float | None:
        return self.accuracy()

    def fit(self, folder: Path, seed: int) -> History:
        """Trains by the recipe, with checkpoints in ``folder``, and returns the history."""
        recipe, groups = self.recipe, self.method.parameter_groups()
        if self.backbone is not None:
            groups.append({"params": list(self.backbone.parameters()), "lr": recipe.backbone_lr})
        optimizer = adamw(groups, lr=recipe.lr, weight_decay=recipe.weight_decay)
        period = recipe.cosine_period or self.steps_per_epoch * recipe.epochs
        return train(
            self,
            optimizer,
            epochs=recipe.epochs,
            scheduler=CosineAnnealingLR(optimizer, period) if recipe.schedule == "cosine" else None,
            patience=recipe.patience,
            folder=folder,
            seed=seed,
            processes=self.processes,
        )
