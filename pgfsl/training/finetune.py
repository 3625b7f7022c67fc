"""Features that run through an image backbone which is being trained."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pgfsl.data import Episodes, Features, ImageSet
from pgfsl.data.images import Images
from pgfsl.devices import autocast
from pgfsl.encoders import Extractor, Seen, save_backbone
from pgfsl.encoders.preprocess import Preprocess
from pgfsl.errors import InputError
from pgfsl.files import cache_dir, scratch_folder
from pgfsl.methods.options import GLOBAL, LAYERS, PATCHES, Needs
from pgfsl.ops.threads import run_on_cores
from pgfsl.ops.transfers import upload
from pgfsl.training.config import Recipe
from pgfsl.training.seeds import derived_seed
from pgfsl.training.workers import ReadAhead


class Finetuner:
    """Holds the trainable float32 copy of a run's backbone.

    Batch norm learns its statistics from the training episodes. They are fixed in validation and
    testing, so that there an image's features never depend on the other images.

    Args:
        extractor: Gives the starting weights.
        recipe: Says whether to augment and to checkpoint gradients.
        seed: Draws the augmentations.
        workers: Processes that prepare the images; by default as many as suit the device.
    """

    def __init__(
        self, extractor: Extractor, recipe: Recipe, seed: int, workers: int | None = None
    ) -> None:
        self.start, self.recipe, self.seed, self.workers = extractor, recipe, seed, workers
        self.backbone = extractor.trainable()
        if recipe.grad_checkpointing:
            try:
                self.backbone.model.set_grad_checkpointing(True)
            except (AttributeError, AssertionError) as error:
                raise InputError(f"{self.backbone.name} has no gradient checkpointing.") from error

    def live(self, data: ImageSet, frozen: Features) -> Features:
        """Returns ``frozen`` with the backbone's tokens computed anew, with gradients."""
        extra = {name: rows for name, rows in frozen.extra.items() if name != LAYERS}
        read = TrainingPictures(
            data.images, self.backbone.preprocess, self.recipe.augment, self.seed
        )
        read_ahead = ReadAhead(read, self.start.device, self.workers)
        return _LiveFeatures(text=frozen.text, extra=extra, tuner=self, read_ahead=read_ahead)

    def extractor(self) -> Extractor:
        """Returns an extractor with the present weights, which have their own key in the cache."""
        return self.start.with_backbone(self.backbone)

    @contextmanager
    def snapshot(self, data: ImageSet, only: np.ndarray, frozen: Features) -> Iterator[Features]:
        """Yields ``frozen`` with tokens from the present weights, on disk until the block ends."""
        needs = self.start.needs
        own = Needs(needs.patches, crop=needs.crop, layers=needs.layers, grid=needs.grid)
        with scratch_folder(cache_dir()) as root:
            new = (
                self.extractor().with_needs(own).features(data, only, frozen.text, None, root=root)
            )
            yield replace(new, extra={**frozen.extra, **new.extra})

    def save(self, path: Path, seen: Seen) -> None:
        """Writes the backbone, with what it has been trained on."""
        self.backbone.seen |= seen
        save_backbone(self.backbone, path)


class TrainingPictures:
    """Decodes and augments the images of episodes. It holds no model, as workers get copies.

    Args:
        images: The training images.
        preprocess: The backbone's.
        augment: Whether to crop, jitter and flip.
        seed: Draws the augmentations.
    """

    def __init__(self, images: Images, preprocess: Preprocess, augment: bool, seed: int) -> None:
        from torchvision.transforms import v2

        self.images, self.preprocess, self.augments, self.seed = images, preprocess, augment, seed
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(preprocess.picture_size, (0.64, 1), (0.8, 1.25)),
                v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2),
                v2.RandomHorizontalFlip(),
            ]
        )

    def __call__(self, episodes: Episodes) -> Tensor:
        """Returns the episodes' images as bytes, ``[images, 3, size, size]``."""
        images, size = episodes.images.tolist(), self.preprocess.decoded_size
        pictures = run_on_cores(lambda i: self.preprocess(self.images.load(i, size)), images)
        if self.augments:  # one at a time, since torchvision draws from a global generator
            ids = np.repeat(episodes.ids, episodes.num_images).tolist()
            pictures = list(map(self.augment, pictures, ids, images))
        return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()

    def augment(self, picture: np.ndarray, episode: int, image: int) -> np.ndarray:
        """Crops, jitters and flips ``[size, size, 3]`` bytes, the same way for the same numbers."""
        with torch.random.fork_rng([], device_type="cpu"):
            torch.default_generator.manual_seed(derived_seed(self.seed, episode, image))
            return np.asarray(self.transform(Image.fromarray(picture)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _LiveFeatures(Features):
    tuner: Finetuner
    read_ahead: ReadAhead[Episodes, Tensor]
    pixels: Tensor | None = None  # of the part that `ahead` gave these features for

    def ahead(self, parts: Iterable[Episodes]) -> Iterator[Features]:
        return (replace(self, pixels=pixels) for pixels in self.read_ahead(parts))

    def take(self, episodes: Episodes, device: Any) -> dict[str, Tensor]:
        assert self.pixels is not None
        backbone, needs = self.tuner.backbone, self.tuner.start.needs
        pixels = backbone.preprocess.standardize(upload(self.pixels, device))
        with autocast(self.tuner.start.precision, torch.device(device)):
            tokens = backbone.tokens(pixels, layers=needs.layers)
        wanted = {GLOBAL, LAYERS, PATCHES} if needs.patches else {GLOBAL, LAYERS}
        live = {name: x.float() for name, x in tokens.items() if name in wanted}
        return super().take(episodes, device) | live

    def batch_size(self, episodes: Episodes, device: Any = "cpu") -> int:
        return 1
