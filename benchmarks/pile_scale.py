"""The time and memory of the pile network on large piles, beside the time of encoding them.

    python benchmarks/pile_scale.py [--images N]...

The piles are random features of 100 classes, in the shapes of fusion's sets. They are made as they
are read, as the feature cache's rows are read on demand, and that time is left out.
"""

import resource
import time
from dataclasses import dataclass, field

import click
import numpy as np
import torch
from image_sets import fusion_extractor

from pgfsl import create_method

WAYS, SHOTS, NOISES = 100, 4, 4093
SHAPES = {"global": (384,), "clip": (512,), "concepts": (512,), "layers": (4, 384)}
SHAPES |= {"clip_layers": (4, 768), "patches": (36, 384)}


@dataclass
class Generated:
    """Row ``i`` is its class's centre plus the product of two of a few noise vectors."""

    shape: tuple[int, ...]
    seconds: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        rng = np.random.default_rng(self.shape[1:])
        self.centres = rng.standard_normal((WAYS, *self.shape[1:]), np.float32)
        self.noise = 1.5 * rng.standard_normal((NOISES, *self.shape[1:]), np.float32)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        start, second = time.process_time(), (rows // NOISES * 17 + rows * 31 + 1) % NOISES
        out = self.centres[rows % WAYS] + self.noise[rows % NOISES] * self.noise[second]
        self.seconds += time.process_time() - start
        return out


def encoding_seconds(images: int = 32) -> float:
    extractor = fusion_extractor()
    pixels = np.random.default_rng(0).integers(0, 255, (images, 224, 224, 3), np.uint8)
    extractor.encode(pixels[:2])
    start = time.process_time()
    extractor.encode(pixels)
    return (time.process_time() - start) / images


@click.command(help=__doc__)
@click.option("--images", "sizes", type=int, multiple=True, default=(10_000, 100_000, 1_000_000))
@click.option("--bare", is_flag=True, help="Only the first encoder's global tokens.")
def main(sizes: tuple[int, ...], bare: bool) -> None:
    per_image, shapes = encoding_seconds(), {"global": SHAPES["global"]} if bare else SHAPES
    method = create_method("fusion", channels=384, transductive=True)
    print(
        "| Images | CPU seconds | Share of the encoding time | Peak memory, GB |\n|---|---|---|---|"
    )
    for size in sorted(sizes):
        pile = {name: Generated((size, *shape)) for name, shape in shapes.items()}
        rows = np.arange(WAYS * SHOTS) + WAYS * size
        support = {name: torch.from_numpy(x[rows]) for name, x in pile.items()}
        start = time.process_time()
        logits = method.fit_features(support, torch.from_numpy(rows % WAYS))(pile)
        seconds = time.process_time() - start - sum(x.seconds for x in pile.values())
        assert (logits.argmax(1) == torch.arange(size) % WAYS).float().mean() > 0.5
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"| {size:,} | {seconds:,.0f} | {seconds / (size * per_image):.1%} | {peak:.1f} |")


if __name__ == "__main__":
    main()
