"""Predictions on a list of episodes, and the metrics that follow from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pgfsl.data import Episodes, Features
from pgfsl.errors import InputError
from pgfsl.methods import Method
from pgfsl.ops.threads import run_on_cores
from pgfsl.ops.transfers import upload
from pgfsl.progress import progress
from pgfsl.training.processes import Processes


def predict(
    methods: Sequence[Method],
    features: Features,
    episodes: Episodes,
    processes: Processes,
    *,
    explicit_edges: bool = False,
    label: str | None = None,
) -> np.ndarray:
    """Predicts the queries' labels. The methods get the queries shuffled.

    Args:
        methods: They all see the same graphs.
        features: Of the items that the episodes were drawn from.
        episodes: What to predict.
        processes: Those that share the work.
        explicit_edges: Whether the first method takes its explicit route.
        label: Of the progress bar; None hides it.

    Returns:
        Shape ``[methods, queries]``, in the order of ``episodes.query_y``.
    """
    device = processes.device
    size = 1 if explicit_edges else features.batch_size(episodes, device)
    starts = range(0, len(episodes), size)
    for method in methods:
        method.eval()

    def answer(start: int) -> Tensor:
        batch, before = episodes[start : start + size].shuffled()
        graph = features.graph(batch, device)
        del graph.y
        first = methods[0](methods[0].with_edges(graph) if explicit_edges else graph)
        best = torch.stack([first, *(method(graph) for method in methods[1:])]).max(-1)
        bar.update(min(size * processes.count, len(episodes) - bar.n))
        labels = best.indices.masked_fill(best.values.isnan(), -1)
        return labels[:, upload(torch.from_numpy(before.argsort()), device)]

    def answer_share(rank: int) -> list[np.ndarray]:
        mine = starts[rank :: processes.count]
        parallel = device.type == "cpu" and not explicit_edges
        # Results stay on a GPU until the end, so that it works while the next batch is read.
        return [labels.cpu().numpy() for labels in run_on_cores(answer, mine, parallel=parallel)]

    with progress(label, len(episodes), unit="episode") as bar:
        shares = processes.map(answer_share, range(processes.count))
    in_order = [shares[i % len(shares)][i // len(shares)] for i in range(len(starts))]
    predictions = np.concatenate(in_order, axis=1)
    if (predictions < 0).any():
        raise InputError("The method gave NaN logits, so there is no accuracy to report.")
    return predictions


def accuracies(predictions: np.ndarray, episodes: Episodes) -> np.ndarray:
    """The percentage right in each episode: ``[..., queries]`` gives ``[..., episodes]``."""
    counts = episodes.num_queries
    right = np.add.reduceat(predictions == episodes.query_y, counts.cumsum() - counts, -1, int)
    return 100 * right / counts


def summary(values: np.ndarray) -> dict[str, float | None]:
    """The mean of per-episode ``values``, and the half-width of its normal 95% interval."""
    half = float(1.96 * values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
    return {"accuracy": float(values.mean()), "ci95": half}


def confusion(predictions: np.ndarray, episodes: Episodes, num_classes: int) -> np.ndarray:
    """Query counts by the data's true class (rows) and predicted class."""
    first = np.repeat(episodes.ways.cumsum() - episodes.ways, episodes.num_queries)
    true, given = episodes.classes[first + episodes.query_y], episodes.classes[first + predictions]
    counts = np.bincount(true * num_classes + given, minlength=num_classes**2)
    return counts.reshape(num_classes, num_classes)
