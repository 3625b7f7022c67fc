"""Which support patches a method matches queries with."""

from collections.abc import Sequence
from math import isqrt
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from pgfsl.errors import InputError
from pgfsl.graph import EpisodeGraph, Role
from pgfsl.plot.inputs import one_episode, pictures
from pgfsl.plot.style import canvas, class_labels

MAX_WAYS, MAX_SHOTS = 10, 8  # that are drawn
BRIGHTEST = 4  # times an even share: the top of the fixed scale
VEIL = LinearSegmentedColormap.from_list("veil", [(0, 0, 0, 0.75), (0, 0, 0, 0)])


@torch.no_grad()
def patch_weights(
    method: Any,
    graph: EpisodeGraph,
    images: Any = None,
    *,
    names: Sequence[str] | None = None,
    title: str = "",
) -> Figure:
    """Draws the support images, with each patch the darker the less it weighs.

    The scale is the same in every such figure. Each class has a row; the first 10 classes are
    drawn, with the first 8 images of each.

    Args:
        method: A method with ``patch_weights(graph)``, such as PatSiML or fusion.
        graph: One episode, whose support images each have a square grid of patches.
        images: The episode's images, as for :func:`episode`.
        names: The classes' names. By default they are numbered.
        title: Text above the figure.

    Returns:
        The figure.
    """
    on_cpu, labels = one_episode(graph, names)
    counts = on_cpu.patch_counts[on_cpu.image_role == Role.SUPPORT].tolist()
    if not all(count and isqrt(count) ** 2 == count for count in counts):
        raise InputError("This needs a square grid of patches for each support image.")
    weights, shown = (
        method.patch_weights(graph).float().cpu().split(counts),
        pictures(on_cpu, images),
    )
    rows = [
        (on_cpu.support_y == c).nonzero().view(-1)[:MAX_SHOTS].tolist()
        for c in range(min(len(labels), MAX_WAYS))
    ]
    shots = max(map(len, rows))
    turned = shots == 1  # one row is easier to read than one column
    shape = (1, len(rows)) if turned else (len(rows), shots)
    figure = canvas(max(1.3 * shape[1] + 1.2, 6.5), 1.3 * shape[0] + 0.5, title)
    grid = figure.add_gridspec(*shape)
    for c, (label, row) in enumerate(zip(class_labels(names, len(labels), 19), rows, strict=False)):
        for shot, i in enumerate(row):
            axes = figure.add_subplot(grid[(0, c) if turned else (c, shot)], xticks=[], yticks=[])
            axes.imshow(shown[i], extent=(0, 1, 1, 0))
            veil(axes, weights[i].view(isqrt(counts[i]), -1).numpy())
            if not shot:
                (axes.set_xlabel if turned else axes.set_ylabel)(label, fontsize=8)
    veil_key(figure, figure.axes, shrink=0.8, aspect=6 * shape[0] + 4)
    return figure


def veil(axes: Axes, weights: np.ndarray) -> None:
    """Darkens the picture in the unit square of ``axes`` by its patches' ``[rows, columns]``."""
    place: Any = {"extent": (0, 1, 1, 0), "aspect": axes.get_aspect(), "interpolation": "nearest"}
    axes.imshow(weights * weights.size, VEIL, Normalize(0, BRIGHTEST), **place)


def veil_key(figure: Figure, beside: Any, **size: Any) -> None:
    """Draws the scale of `veil`."""
    key = ScalarMappable(Normalize(0, BRIGHTEST), VEIL)
    bar = figure.colorbar(key, ax=beside, extend="max", **size)
    bar.set_label("Weight, in even shares", fontsize=8)
