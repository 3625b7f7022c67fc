"""The one training loop. What it trains is an :class:`Objective`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tensorboardX import SummaryWriter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pgfsl.errors import InputError
from pgfsl.ops.transfers import download
from pgfsl.progress import progress
from pgfsl.training.checkpoint import CHECKPOINT, History, Weights, load_checkpoint, save_checkpoint
from pgfsl.training.objective import Means, Objective
from pgfsl.training.processes import Processes
from pgfsl.training.seeds import derived_seed, seeded


def train(
    objective: Objective,
    optimizer: Optimizer,
    *,
    epochs: int,
    scheduler: LRScheduler | None = None,
    patience: int = 0,
    folder: str | Path | None = None,
    seed: int = 0,
    processes: Processes | None = None,
    label: str | None = "Training",
) -> History:
    """Trains an objective, and leaves it in eval mode with the weights of its best epoch.

    Args:
        objective: The model, its batches and its loss. If it validates, the untrained weights
            compete as epoch 0; otherwise the last epoch is kept.
        optimizer: A new optimizer of its parameters.
        epochs: The most epochs.
        scheduler: A new scheduler of that optimizer, which steps after each update.
        patience: Stop after this many epochs without a better validation score; 0 never does.
        folder: Gets a checkpoint and TensorBoard logs after each epoch. If it already holds a
            checkpoint, training goes on from there.
        seed: With the epoch, seeds the global random generators. The caller's are restored.
        processes: Those that share the work, under a launcher such as ``torchrun``.
        label: Of the progress bar; None hides it.

    Returns:
        A dict for each epoch: its ``"epoch"``, the mean ``"loss"`` and other metrics, and
        ``"val_accuracy"`` if the objective validates.

    Example:
        >>> class Doubling(Objective):
        ...     def __init__(self):
        ...         super().__init__(steps_per_epoch=20)
        ...         self.model = torch.nn.Linear(1, 1)
        ...     def batches(self, epoch):
        ...         return torch.randn(20, 8, 1)
        ...     def forward(self, x, epoch):
        ...         return (self.model(x) - 2 * x).square().mean()
        >>> objective = Doubling()
        >>> history = train(objective, torch.optim.Adam(objective.parameters(), 0.1), epochs=5)
        >>> history[-1]["loss"] < history[0]["loss"]
        True
    """
    processes = processes or Processes(next(objective.parameters()).device)
    checkpoint = None if folder is None else Path(folder, CHECKPOINT)
    validates = type(objective).validate is not Objective.validate
    steps = objective.steps_per_epoch
    history: History = []
    best: Weights = {}

    def update(batch: Any, epoch: int, step: int) -> Means:
        means: Means = {"loss": torch.zeros((), device=processes.device)}
        for part, fraction in objective.split(batch, processes):
            out = objective(part, epoch)
            out = out if isinstance(out, dict) else {"loss": out}
            (out["loss"] * fraction).backward()
            for name, value in out.items():
                means[name] = means.get(name, 0) + value.detach() * fraction
        means = {name: processes.sum(value) for name, value in means.items()}
        processes.sum_gradients(objective.parameters())
        objective.before_update(optimizer, step)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        objective.after_update(means, step)
        return download(means)  # the one point in a step at which the host waits for a GPU

    def require_finite(tensors: Iterable[torch.Tensor], epoch: int) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            kept = f"{checkpoint} keeps epoch {epoch - 1}. " if checkpoint else ""
            raise InputError(
                f"The loss became non-finite in epoch {epoch}. {kept}{objective.advice}"
            )

    def run_epoch(epoch: int) -> dict[str, float]:
        objective.train()
        sums: dict[str, float] = defaultdict(float)
        total = 0.0
        for step, batch in enumerate(objective.batches(epoch), (epoch - 1) * steps):
            means, weight = update(batch, epoch, step), objective.batch_weight(batch)
            require_finite(means.values(), epoch)
            for name, value in objective.metrics(means).items():
                sums[name] += weight * value
            total += weight
            bar.update()
        require_finite(objective.parameters(), epoch)  # no loss has seen the last update
        processes.average_batch_norm(objective)
        return {name: value / total for name, value in sums.items()}

    first = 0
    if checkpoint and processes.on_main(checkpoint.exists):
        best, history = load_checkpoint(checkpoint, objective, optimizer)
        first = history[-1]["epoch"] + 1 if history else 1
        if scheduler:
            optimizer.step()  # without gradients it does nothing, but a scheduler expects it first
            for _ in range((first - 1) * steps):
                scheduler.step()

    with progress(label, epochs * steps, unit="step", initial=max(first - 1, 0) * steps) as bar:
        for epoch in range(first, epochs + 1):
            if patience and history and epoch - best_epoch(history) > patience:
                break
            with seeded(derived_seed(seed, epoch, processes.rank)):
                row = {"epoch": epoch, "loss": None, **(run_epoch(epoch) if epoch else {})}
                if validates:
                    with torch.no_grad():
                        row["val_accuracy"] = objective.eval().validate()
            if epoch or validates:
                history.append(row)
            if validates and best_epoch(history) == epoch:
                best = {k: v.to("cpu", copy=True) for k, v in objective.state_dict().items()}
            shown = ("epoch", "loss", "val_accuracy")
            bar.set_postfix({k: row[k] for k in shown if row.get(k) is not None}, refresh=False)
            if checkpoint and processes.is_main:
                save_checkpoint(checkpoint, objective, optimizer, best, history)
                if history:
                    log_scalars(checkpoint.parent, row)
    if best:
        objective.load_state_dict(best)
    objective.eval()
    return history


def adamw(
    groups: Iterable[dict[str, Any]], *, lr: float, weight_decay: float = 0.0
) -> torch.optim.AdamW:
    """Returns an AdamW optimizer in which only matrices decay.

    Args:
        groups: Parameter groups. One without an ``"lr"`` takes ``lr``.
        lr: The learning rate.
        weight_decay: Of the parameters with two or more dimensions.
    """
    # Stored checkpoints number their moments in this order. timm's `param_groups_weight_decay`
    # has another, which also changes with the decay, and runs on features need not import timm.
    split = [
        {
            "params": [p for p in group["params"] if p.requires_grad and (p.dim() > 1) == matrices],
            "lr": group.get("lr", lr),
            "weight_decay": weight_decay * matrices,
        }
        for group in groups
        for matrices in (True, False)
    ]
    return torch.optim.AdamW([group for group in split if group["params"]], fused=True)


def best_epoch(history: History) -> int:
    """Returns the first epoch with the highest validation score, or the last if there is none."""
    if history[-1].get("val_accuracy") is None:
        return history[-1]["epoch"]
    return max(history, key=lambda row: row["val_accuracy"])["epoch"]


def log_scalars(folder: Path, row: dict[str, Any]) -> None:
    """Adds one epoch's metrics to the event files that ``tensorboard --logdir`` shows."""
    with SummaryWriter(str(folder / "logs"), filename_suffix=f".{row['epoch']:06}") as writer:
        for name, value in row.items():
            if name != "epoch" and value is not None:
                writer.add_scalar(name, value, row["epoch"])
