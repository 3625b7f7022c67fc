"""What the training loop asks of the thing that it trains."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pgfsl.training.processes import Processes

Means = dict[str, Tensor]  # by name, means over a batch's items, so that its parts can be pooled


class Objective(torch.nn.Module):
    """A model together with its batches and its loss, for :func:`pgfsl.training.train`.

    A subclass holds the model as an attribute, and defines :meth:`batches` and :meth:`forward`.
    The other methods are optional. Its ``state_dict()`` is what a checkpoint keeps.

    Args:
        steps_per_epoch: The number of batches that :meth:`batches` gives.
    """

    advice = "Try a lower learning rate."  # ends the error about a non-finite loss

    def __init__(self, steps_per_epoch: int) -> None:
        super().__init__()
        self.steps_per_epoch = steps_per_epoch

    def batches(self, epoch: int) -> Iterable[Any]:
        """Returns the batches of an epoch. Each makes one update.

        The global random generators have been seeded from the run's seed and the epoch, so a
        resumed run draws what an unbroken one does.

        Args:
            epoch: Counted from 1.
        """
        raise NotImplementedError

    def forward(self, batch: Any, epoch: int) -> Tensor | Means:
        """Returns the scalar loss of a batch, or a dict of it as ``"loss"`` and other means.

        Args:
            batch: One of :meth:`batches`, or a part of it from :meth:`split`.
            epoch: Counted from 1.
        """
        raise NotImplementedError

    def validate(self) -> float | None:
        """Returns the validation accuracy, or any score for which higher is better.

        If a subclass defines this, it runs in eval mode and without gradients, before training
        and after each epoch, and the weights of the best epoch are the ones that are kept.
        """
        return None

    def split(self, batch: Any, processes: Processes) -> Iterable[tuple[Any, float]]:
        """Returns this process's parts of a batch, each with its fraction of the whole.

        The parts' gradients are accumulated. By default each process takes the batch as it is.

        Args:
            batch: One of :meth:`batches`.
            processes: Has this one's ``rank``, their ``count``, and ``share(items)``.
        """
        return [(batch, 1 / processes.count)]

    def batch_weight(self, batch: Any) -> float:
        """Returns how much a batch counts in the epoch's logged means.

        Args:
            batch: One of :meth:`batches`.
        """
        return 1

    def before_update(self, optimizer: Optimizer, step: int) -> None:
        """Is called once a step's gradients are complete: to clip them, say.

        Args:
            optimizer: It is about to step.
            step: Counted from 0, over all epochs.
        """

    def after_update(self, means: Means, step: int) -> None:
        """Is called once the optimizer has stepped.

        Args:
            means: What :meth:`forward` gave, over the whole batch.
            step: Counted from 0, over all epochs.
        """

    def metrics(self, means: Means) -> dict[str, float]:
        """Returns what to log of one update; by default, every scalar among ``means``.

        Args:
            means: What :meth:`forward` gave, over the whole batch, on the CPU.
        """
        return {name: float(value) for name, value in means.items() if not value.dim()}
