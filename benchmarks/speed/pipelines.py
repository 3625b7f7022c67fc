"""From files or cached features to accuracies."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from measure import Row, best_times, row, timed, with_memory
from PIL import Image
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from pgfsl import create_method
from pgfsl.data import EpisodeSpec, Features, sample_episodes
from pgfsl.experiments import run
from pgfsl.training.config import EncoderOptions
from pgfsl.training.evaluate import accuracies, predict
from pgfsl.training.processes import Processes

BACKBONE = EncoderOptions.backbone


def write_images(folder: str, classes: int, each: int, size: tuple[int, int], suffix: str) -> str:
    """Smooth pictures with grain, which compress about as photos do."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 24, (*size[::-1], 3), np.uint8)
    for c in range(classes):
        Path(folder, f"class{c}").mkdir(parents=True)
        shared = rng.integers(0, 100, (4, 4, 3), np.uint8)
        for i in range(each):
            small = Image.fromarray(shared + rng.integers(0, 130, shared.shape, np.uint8))
            pixels = np.asarray(small.resize(size, Image.Resampling.BILINEAR)) + grain
            Image.fromarray(pixels).save(Path(folder, f"class{c}", f"{i:03}{suffix}"), quality=90)
    return folder


def timm_model(**options: Any) -> tuple[Any, Any]:
    model = timm.create_model(BACKBONE, pretrained=True, **options).eval()
    size = options.get("img_size", 224)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    return model, timm.data.create_transform(**config)


def episodes() -> Iterator[Row]:
    """2,000 episodes of protonet on 12,000 features of 384 channels."""
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None  # as easyfsl calls it
    labels = np.arange(20).repeat(600)
    x = 0.3 * torch.randn(20, 384)[labels] + torch.randn(len(labels), 384)
    dataset, network = FeaturesDataset(labels.tolist(), x, []), PrototypicalNetworks()
    method = create_method("protonet", channels=384, metric="l2")

    def ours(shot: int) -> float:
        drawn = sample_episodes(labels, EpisodeSpec(5, shot, 15), 2000)
        return accuracies(predict([method], Features(x.numpy()), drawn, Processes()), drawn).mean()

    def peer(shot: int) -> float:
        sampler = TaskSampler(dataset, n_way=5, n_shot=shot, n_query=15, n_tasks=2000)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
        return 100 * evaluate(network, loader, "cpu", use_tqdm=False)

    for shot in (1, 5):
        works = partial(ours, shot), partial(peer, shot)
        works[0]()
        scores, memory = zip(*map(with_memory, works), strict=True)
        assert abs(scores[0] - scores[1]) < 0.7, "on other episodes, but of the same data"
        yield row(f"{shot}-shot", best_times(*works, least=2), memory)


def from_files() -> Iterator[Row]:
    """1,000 five-shot episodes of 20 x 600 PNGs at 80 px, in fp32. The peer is timed on five."""
    data = {"test": write_images("data", 20, 600, (32, 32), ".png")}
    model, transform = timm_model(img_size=80)
    files = ImageFolder("data", transform)
    sample = sample_episodes(np.arange(20).repeat(600), EpisodeSpec(5, 5, 15), 5, seed=[0, 0])

    @torch.inference_mode()
    def peer() -> list[float]:
        batches, scores = sample.images.reshape(5, -1), []
        for pixels, _ in DataLoader(files, batch_sampler=batches, num_workers=2):
            x = model(pixels)
            given = (x[25:] @ normalize(x[:25].view(5, 5, -1).mean(1), dim=-1).T).argmax(1)
            scores.append(100 * float((given == torch.arange(75) // 15).float().mean()))
        return scores

    expected, peak = with_memory(peer)
    whole = timed(peer) * 1000 / len(sample)
    settings = {"shot": 5, "image_size": 80, "precision": "fp32", "figures": False}
    for label in ("cold", "warm"):
        work = partial(run, "protonet", data=data, out=label, **settings)
        seconds, memory = with_memory(partial(timed, work))
        own = np.loadtxt(f"{label}/results.csv", delimiter=",", skiprows=1)[: len(sample), 1]
        assert np.abs(own - expected).max() < 1.5, "a query at most"
        yield row(f"{label} cache", [seconds, whole], [memory, peak])
