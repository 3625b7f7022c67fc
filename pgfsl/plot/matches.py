"""The figures of a classifier's explanations. Each colour scale is the same in every figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch, Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image

from pgfsl.plot.style import canvas, colour, plain
from pgfsl.plot.weights import veil, veil_key

SIDE = 2.7  # inches
MAX_EVIDENCE = 0.6  # the cosine at the top of the scale


def patch_evidence(name: str, image: Image.Image, matches: Sequence[Any]) -> Figure:
    """Draws the patches of an image that make up each class's patch score, beside an example.

    Args:
        name: What the title calls the image.
        image: The image.
        matches: The classifier's matches, which get a row each. They must have ``evidence``.

    Returns:
        The figure.
    """
    shape = min(max(image.height / image.width, 0.6), 1.4)
    title = f"Patches of {name} that count for each class, and what the graph found in an example"
    figure = canvas(2 * SIDE + 2.4, len(matches) * (shape * SIDE + 0.5) + 0.3, title)
    rows = figure.subplots(len(matches), 2, squeeze=False)
    for (left, right), match in zip(rows, matches, strict=True):
        score = match.evidence[match.counted].mean()
        heading = f"{plain(match.label, 28)}: {match.score:.1%}\npatch score {score:.2f}"
        _picture(left, image.convert("L").convert("RGB"), heading, fontweight="bold")
        style = {"alpha": 0.6, "extent": (0, 1, 1, 0), "aspect": left.get_aspect()}
        shown = left.imshow(match.evidence, "magma", vmin=0, vmax=MAX_EVIDENCE, **style)
        step = 1 / len(match.counted)
        for row, column in step * np.argwhere(match.counted):
            left.add_patch(Rectangle((column, row), step, step, fill=False, color="white"))
        _picture(right, match.example, plain(match.path, 40))
        veil(right, match.weights)
    size: Any = {"shrink": 0.7, "aspect": 12 * len(rows)}
    bar = figure.colorbar(shown, ax=rows[:, 0], location="left", extend="both", **size)
    bar.set_label("Cosine with the class's patch; the outlined ones count", fontsize=8)
    veil_key(figure, rows[:, 1], **size)
    return figure


def patch_matches(name: str, image: Image.Image, matches: Sequence[Any]) -> Figure:
    """Draws how well each patch of an image is matched, and lines to some of the matches.

    Args:
        name: What the title calls the image.
        image: The image.
        matches: The classifier's matches, which get a row each.

    Returns:
        The figure.
    """
    shape = min(max(image.height / image.width, 0.6), 1.4)
    title = f"What {name} has in common with each class's nearest example; not part of its score"
    figure = canvas(3 * SIDE + 0.9, len(matches) * (shape * SIDE + 0.35), title)
    rows = figure.subplots(len(matches), 3, squeeze=False)
    for (heat, left, right), match in zip(rows, matches, strict=True):
        _picture(heat, image.convert("L").convert("RGB"), "How well each patch is matched")
        shown = heat.imshow(
            match.similarity, "magma", alpha=0.75, extent=(0, 1, 1, 0), aspect=heat.get_aspect()
        )
        shown.set_clim(0, 1)
        _picture(left, image, f"{plain(match.label, 28)}: {match.score:.1%}", fontweight="bold")
        _picture(right, match.example, plain(match.path, 40))
        for i, (start, end) in enumerate(match.pairs):
            line = ConnectionPatch(start, end, left.transData, right.transData, color=colour(i))
            line.set(linewidth=1.3, path_effects=[withStroke(linewidth=2.6, foreground="white")])
            figure.add_artist(line).set_in_layout(False)
            for axes, place in ((left, start), (right, end)):
                axes.scatter(*place, s=60, color=colour(i), edgecolors="white", marker="s")
    bar = figure.colorbar(shown, ax=rows[:, 0], location="left", shrink=0.7, aspect=12 * len(rows))
    bar.set_label("Best cosine with a patch of the example", fontsize=9)
    return figure


def _picture(axes: Axes, image: Image.Image, title: str, **style: Any) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=9, **style)
    axes.set_autoscale_on(False)
    axes.set_axis_off()
