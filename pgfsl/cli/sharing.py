"""The classifier's commands under ``torchrun`` or ``accelerate launch``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pgfsl.classifier.options import holds_examples
from pgfsl.cli.classifier_params import parse_settings
from pgfsl.export.format import is_onnx
from pgfsl.progress import is_first_process, is_only_process


def share_encoding(
    source: Path | None,
    settings: dict[str, Any],
    pile: Sequence[str] = (),
    *,
    held_out: bool = False,
) -> None:
    """Has each process encode its share into the feature cache, and ends all but the first.

    That one goes on as a single process would, so everything is printed and written once.

    Args:
        source: A classifier's file, or labelled images, whose encoding is shared too.
        settings: The command's flags that say which classifier to use.
        pile: The paths of the other images.
        held_out: Whether the command also reads the val and test splits of labelled images.
    """
    if is_only_process():
        return
    if not (source and is_onnx(source)):  # an exported model has no cache to share through
        _encode_share(source, parse_settings(settings), pile, held_out)
    if not is_first_process():
        click.get_current_context().exit()


def _encode_share(
    source: Path | None, settings: dict[str, Any], pile: Sequence[str], held_out: bool
) -> None:
    import numpy as np

    from pgfsl.classifier import storage
    from pgfsl.classifier.folders import read_labelled, split_settings
    from pgfsl.classifier.pipeline import Pipeline
    from pgfsl.data.images import as_images, concatenate
    from pgfsl.training.processes import Processes

    table, params = split_settings(settings)
    processes, images = Processes(params.get("device")), as_images(pile)  # picks this one's GPU
    if source and not holds_examples(source):
        pipeline = storage.load(source, params)[0].pipeline
    else:
        pipeline = Pipeline.from_params(params)
        if source:
            listing = read_labelled(source, table)
            read = held_out | ~np.isin(listing.splits, ["val", "test"])
            images = concatenate([listing.items.images.take(np.flatnonzero(read)), images])
    # The first process reports the unreadable images when it meets them again.
    pipeline.extractor.mapped(images.take(processes.share(range(len(images)))), "images")
    processes.leave()
