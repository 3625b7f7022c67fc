"""``pgfsl pretrain`` as a function."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from pgfsl.data import Dataset, ImageSet, load_dataset
from pgfsl.data.leaks import without_copies
from pgfsl.encoders import Seen, save_backbone
from pgfsl.errors import InputError
from pgfsl.lazy import import_extra
from pgfsl.training.checkpoint import CHECKPOINT
from pgfsl.training.config import DataOptions, Runtime
from pgfsl.training.folder import LOGS, FolderFormat
from pgfsl.training.pretrain.config import Loading, PretrainConfig
from pgfsl.training.pretrain.trunk import Trunk, create_trunk
from pgfsl.training.processes import Processes
from pgfsl.training.runs import BACKBONE, save_metrics
from pgfsl.training.seeds import seeded

PRETRAINING = FolderFormat("pretraining", 1, lambda config: [CHECKPOINT, LOGS, BACKBONE])


@seeded(0)  # so that the caller's generators are left alone
def pretrain(
    *, out: str | Path | None = None, overwrite: bool = False, **settings: Any
) -> dict[str, Any]:
    """Trains a backbone from random weights on the training classes, and saves it in a folder.

    Args:
        out: The folder; by default a new one under ``runs``. An unfinished one resumes.
        overwrite: Whether to replace another backbone in that folder, once this one is trained.
        settings: The options of ``pgfsl pretrain``, with underscores. ``data`` may also be any
            images that :func:`pgfsl.data.load_dataset` takes.

    Returns:
        What ``--json`` prints, with the path of the backbone file as ``"backbone"``.
    """
    import_extra("lightly", extra="pretrain", purpose="Pretraining")
    from pgfsl.training.pretrain.ibot import IBOT
    from pgfsl.training.pretrain.objective import Pretraining
    from pgfsl.training.pretrain.tasks import Supervised
    from pgfsl.training.pretrain.views import Views

    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    loading, runtime = Loading.pick(given), Runtime.pick(given)
    processes = Processes(runtime.device)
    given = {k: v for k, v in given.items() if k not in (*vars(loading), "device", "workers")}
    objects = {} if isinstance(given.get("data"), str) else {"data": given.pop("data", None)}
    dataset = load_dataset(**vars(DataOptions.pick(given)) | objects)
    config = PretrainConfig.resolve(given, dataset.name)

    data, notes = _training_images(dataset)
    torch.manual_seed(config.recipe.seed)
    trunk = create_trunk(config.model, config.recipe.drop_path)
    recipe = replace(config.recipe, batch_size=min(config.recipe.batch_size, len(data)))
    if recipe.batch_size < processes.count:
        raise InputError(f"{processes.count} processes cannot share {recipe.batch_size} image(s).")
    ibot = recipe.objective == "ibot"
    task = (
        IBOT(trunk, config.ibot)
        if ibot and isinstance(trunk, Trunk)
        else Supervised(trunk, len(data.classes))
    )
    task.to(processes.device)

    images = xxh3_64_hexdigest(data.digests.tobytes() + data.labels.tobytes())
    with PRETRAINING.claim(
        out,
        {"settings": config.settings, "images": images},
        processes,
        default=Path("runs", f"{recipe.objective}-{dataset.name}"),
        overwrite=overwrite,
        resumable=lambda stored: stored | {"settings": vars(DataOptions()) | stored["settings"]},
    ) as (folder, work):
        views = Views(data, trunk, config)
        history = Pretraining(task, views, recipe, loading, processes, runtime.workers).fit(work)
        backbone = task.backbone()
        backbone.seen = Seen.of(data)
        result = {
            "backbone": str(folder / BACKBONE),
            "run": str(folder),
            "objective": recipe.objective,
            "model": {
                "arch": config.model.arch,
                "image_size": backbone.preprocess.size,
                "patches": trunk.grid**2,
                "channels": trunk.channels,
                "parameters": sum(p.numel() for p in backbone.parameters()),
            },
            "data": {"name": dataset.name, "classes": len(data.classes), "images": len(data)},
            "history": history,
            "notes": notes,
        }
        processes.on_main(lambda: save_backbone(backbone, work / BACKBONE))
        processes.on_main(lambda: save_metrics(work, result))
    return result


def _training_images(dataset: Dataset) -> tuple[ImageSet, list[str]]:
    """The training split without copies of held-out images, and what a reader should know."""
    data, notes = dataset.train, list(dataset.notes)
    if len(data) and not data.images.has_pixels:
        raise InputError("Pretraining needs pictures, but the data is features or graphs.")
    kept = without_copies(data, dataset.test, dataset.val) if len(data) else data
    if not len(kept):
        raise InputError(
            f"{dataset.name} has no training images: its {len(dataset.test.classes)} test classes "
            "are held out. Give more classes, or folders named train, val and test."
        )
    if copies := len(data) - len(kept):
        notes.append(f"{copies} copies of other images were left out of the train split.")
    return kept, notes
