"""From files to features or labels. Every side has loaded its models, and nothing is cached."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import plain
import torch
from measure import Row, best_times, row, with_memory
from pipelines import BACKBONE, timm_model, write_images
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from pgfsl import FewShotClassifier
from pgfsl.data import read_image_set
from pgfsl.encoders import Encoder, load_backbone
from pgfsl.encoders.store import clear_cache

BATCH = 8
FOLDERS = {
    "48 PNGs of 32 px": (24, (32, 32), ".png"),
    "48 JPEGs of 640 x 480": (24, (640, 480), ".jpg"),
    "16 JPEGs of 12 megapixels": (8, (4000, 3000), ".jpg"),
}
Network = Callable[[Tensor], Tensor]


def in_torch(model: Any) -> Network:
    """At torch's fastest precision on this processor."""
    model = model.to(dtype := plain.fastest_dtype())
    return lambda pixels: model(pixels.to(dtype)).float()


def in_openvino(model: Any) -> Network:
    """At OpenVINO's default precision, which is bf16 on processors that have it."""
    sys.modules["openvino_telemetry"] = None  # it would report its use
    import openvino

    shape = BATCH, 3, 224, 224
    converted = openvino.convert_model(model, example_input=torch.zeros(shape), input=[shape])
    compiled = openvino.compile_model(converted, "CPU")
    return lambda pixels: torch.from_numpy(compiled(pixels.numpy())[0])


def peers(models: list[Any], transforms: list[Any]) -> list[Callable[[str], Tensor]]:
    """From a folder to its images' unit vectors, with a decoding worker for each core."""

    @torch.inference_mode()
    def encode(networks: list[Network], folder: str) -> Tensor:
        files = ImageFolder(folder, lambda image: [transform(image) for transform in transforms])
        rows = [
            torch.cat([normalize(run(x)) for run, x in zip(networks, batches, strict=True)], 1)
            for batches, _ in DataLoader(files, BATCH, num_workers=torch.get_num_threads())
        ]
        return torch.cat(rows)

    compiled = [*map(in_openvino, models)]  # before the models are rounded
    return [partial(encode, networks) for networks in ([*map(in_torch, models)], compiled)]


def compared(label: str, folder: str, ours: Any, others: list[Any]) -> tuple[Row, list[Any]]:
    works = [partial(side, folder) for side in (ours, *others)]
    answers, memory = zip(*map(with_memory, works), strict=True)
    times = best_times(*works, least=2)
    cells = row(label, times[:2], memory[:2])
    return cells | {"Ratio to OpenVINO": f"{times[2] / times[0]:.2f}"}, list(answers)


def encoding() -> Iterator[Row]:
    folders = {
        label: write_images(str(i), 2, *shape) for i, (label, shape) in enumerate(FOLDERS.items())
    }
    classifier, others = (
        FewShotClassifier.open(folders[next(iter(folders))]),
        peers(*plain.models()),
    )

    def classify(folder: str) -> np.ndarray:
        clear_cache(())
        return classifier.predict(sorted(Path(folder).glob("*/*")))

    for label, folder in folders.items():
        cells, (labels, *vectors) = compared(f"The classifier, {label}", folder, classify, others)
        assert np.mean(labels == np.sort(labels)) > 0.9 and cosine_similarity(*vectors).min() > 0.99
        yield cells

    model, transform = timm_model()
    others = peers([model], [transform])

    def encode(encoder: Encoder, folder: str) -> Tensor:
        batches = encoder.encode(read_image_set(folder).images)
        return torch.from_numpy(np.concatenate([batch.pooled for batch in batches]))

    for precision in ("auto", "int8"):
        ours = partial(encode, encoder := Encoder(load_backbone(BACKBONE), precision=precision))
        for label, folder in list(folders.items())[::2]:
            cells, answers = compared(
                f"A run in {encoder.precision}, {label}", folder, ours, others
            )
            assert cosine_similarity(*answers[:2]).min() > 0.98
            yield cells
