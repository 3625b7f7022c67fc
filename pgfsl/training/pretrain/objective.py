"""Pretraining as an objective of the training loop."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lightly.utils.scheduler import cosine_schedule
from torch.optim import Optimizer

from pgfsl.devices import autocast, pick_precision
from pgfsl.training.checkpoint import History
from pgfsl.training.loop import adamw, train
from pgfsl.training.objective import Means, Objective
from pgfsl.training.pretrain.config import Loading, Recipe
from pgfsl.training.pretrain.tasks import Task
from pgfsl.training.pretrain.views import Batch, Views
from pgfsl.training.processes import Processes
from pgfsl.training.workers import ReadAhead

FINAL_LR, MAX_NORM = 1e-6, 3.0
MicroBatches = Iterator[Batch]


class Pretraining(Objective):
    """A task's loss on augmented views, with iBOT's schedules and gradient clipping.

    Args:
        task: The networks and their loss.
        views: The training images.
        recipe: The batch size, the epochs and the optimizer's settings.
        loading: How many images a process holds at once.
        processes: Those that share each batch.
        workers: Processes that prepare the views; by default as many as suit the device.
    """

    advice = "Try a lower --lr or --precision fp32, with another --out."

    def __init__(
        self,
        task: Task,
        views: Views,
        recipe: Recipe,
        loading: Loading,
        processes: Processes,
        workers: int | None = None,
    ) -> None:
        super().__init__(len(views.data) // recipe.batch_size)
        self.task, self.views, self.recipe = task, views, recipe
        self.loading, self.processes = loading, processes
        self.read_ahead = ReadAhead(views.__getitem__, processes.device, workers)
        self.precision = pick_precision(recipe.precision, processes.device)

    def batches(self, epoch: int) -> Iterator[MicroBatches]:
        size, micro = self.recipe.batch_size, self.loading.micro_batch
        starts = range(0, len(self.processes.share(range(size))), micro)
        mine = map(self.processes.share, self.views.batches(epoch, size))
        keys = [(epoch, ids[start : start + micro]) for ids in mine for start in starts]
        parts = self.read_ahead(keys)
        return (islice(parts, len(starts)) for _ in range(self.steps_per_epoch))

    def split(self, batch: MicroBatches, processes: Processes) -> Iterator[tuple[Batch, float]]:
        for part in batch:
            fraction = len(part.labels) / self.recipe.batch_size
            yield self.views.on_device(part, processes.device), fraction

    def forward(self, batch: Batch, epoch: int) -> Means:
        with autocast(self.precision, self.processes.device):
            return self.task(batch, epoch)

    def before_update(self, optimizer: Optimizer, step: int) -> None:
        for grad in (p.grad for p in self.parameters() if p.grad is not None):
            grad.mul_((MAX_NORM / (grad.norm() + 1e-6)).clamp(max=1))  # each alone, as iBOT does
        lr, weight_decay = schedule(self.recipe, step, self.steps_per_epoch)
        for group in optimizer.param_groups:
            group.update(lr=lr, weight_decay=weight_decay * (group["params"][0].dim() > 1))

    def after_update(self, means: Means, step: int) -> None:
        self.task.after_update(means, step, self.steps_per_epoch * self.recipe.epochs)

    def metrics(self, means: Means) -> dict[str, float]:
        return super().metrics(means) | self.task.metrics(means)

    def fit(self, folder: Path) -> History:
        """Trains by the recipe, with checkpoints in ``folder``, and returns the history."""
        optimizer = adamw([{"params": list(self.parameters())}], lr=self.recipe.lr)
        return train(
            self,
            optimizer,
            epochs=self.recipe.epochs,
            folder=folder,
            seed=self.recipe.seed,
            processes=self.processes,
            label="Pretraining",
        )


def schedule(recipe: Recipe, step: int, steps_per_epoch: int) -> tuple[float, float]:
    """Returns the learning rate and the weight decay of a step, counted from 0."""
    steps, warmup = recipe.epochs * steps_per_epoch, recipe.warmup_epochs * steps_per_epoch
    top = recipe.lr * recipe.batch_size / 256
    if step < warmup:
        lr = top * (step + 1) / warmup
    else:
        lr = cosine_schedule(step - warmup, steps - warmup + 1, top, min(FINAL_LR, top))
    return lr, cosine_schedule(step, steps + 1, recipe.weight_decay, recipe.final_weight_decay)
