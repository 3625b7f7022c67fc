"""The image sets that the benchmarks tune and report on, as class folders of links.

    python benchmarks/image_sets.py --root DIR SETS

DIR holds the class folders ``cifar100``, ``mini_imagenet``, ``grocery``, ``omniglot``, ``steel``,
``textures`` and ``waste``; docs/results.md names their sources. SETS gets a folder for each name
below. Designs are chosen on the ``-val`` sets, and results are reported on the others.
"""

from pathlib import Path

import click
import torch
from torch import Tensor

from pgfsl.data import ImageSet, load_dataset
from pgfsl.encoders import Extractor
from pgfsl.methods import method_options
from pgfsl.training.pile.job import train_pile_network

VALIDATION = ("cifar-val", "mini-val", "grocery-val", "omniglot-val")
REPORTED = (
    "cifar-test",
    "mini-test",
    "grocery-test",
    "omniglot-test",
    "steel",
    "textures",
    "waste",
)
TRAINING = (*VALIDATION, *REPORTED[2:], "synthetic")  # of the shipped network
FOLDS = ("cifar", "omniglot", "textures"), ("mini", "steel"), ("grocery", "waste")
BENCHMARKS = {"cifar": ("cifar-fs", "cifar100"), "mini": ("mini-imagenet", "mini_imagenet")}


def image_set(name: str, root: Path) -> ImageSet:
    """At most 60 images per class. An eighth of Omniglot's classes validate, and an eighth test."""
    source, _, split = name.partition("-")
    if source in BENCHMARKS:
        benchmark, folder = BENCHMARKS[source]
        most = 60 if name == "cifar-test" else 40
        return load_dataset(benchmark, root=root / folder, max_per_class=most).splits[split]
    if source == "synthetic":
        return load_dataset(source, way="all", max_per_class=7).test
    data = load_dataset(root / source, way="all", max_per_class=60).test
    if source == "grocery":
        return data.subset((data.labels % 4 == 0) == (split == "val"))
    if source == "omniglot":
        return data.subset(data.labels % 8 == (split == "test"))
    return data


def held_out_network(name: str, sets: Path, networks: Path) -> str:
    """The gate and the pile network, trained without the dataset of the set ``name``."""
    (fold,) = (fold for fold in FOLDS if name.startswith(fold))
    if not (path := networks / f"without-{'-'.join(fold)}.safetensors").exists():
        with torch.enable_grad():
            train_pile_network(
                [sets / other for other in TRAINING if not other.startswith(fold)], path
            )
    return str(path)


def fusion_extractor(precision: str = "auto") -> Extractor:
    options = method_options("fusion")
    return Extractor(
        options().needs(), **options.defaults({}), precision=precision, keep_loaded=True
    )


def encoded(data: ImageSet, extractor: Extractor) -> tuple[dict[str, Tensor], Tensor | None]:
    """The feature sets, and the class names' embeddings if there are names."""
    named = data.names and extractor.needs.text
    return extractor.examples(data), torch.from_numpy(extractor.text(data.names)) if named else None


@click.command(help=__doc__)
@click.option("--root", type=click.Path(exists=True, path_type=Path), required=True)
@click.argument("out", metavar="SETS", type=click.Path(path_type=Path))
def main(root: Path, out: Path) -> None:
    for name in (*VALIDATION, *REPORTED, "synthetic"):
        data = image_set(name, root.resolve())
        (out / name).mkdir(parents=True)
        for i, label in enumerate(data.labels):
            (folder := out / name / data.classes[label]).mkdir(parents=True, exist_ok=True)
            if name == "synthetic":
                data.images.load(i).save(folder / f"{i}.png")
            else:
                (folder / Path(data.images.name(i)).name).symlink_to(data.images.name(i))


if __name__ == "__main__":
    main()
