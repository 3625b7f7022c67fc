"""Augmented views of images, with their masks and drop-path noise."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightly.models.utils import random_block_mask_image
from lightly.transforms.ibot_transform import IBOTViewTransform
from torch import Tensor
from torchvision.transforms.v2 import Compose, PILToTensor

from pgfsl.data import ImageSet
from pgfsl.ops.transfers import upload
from pgfsl.training.pretrain.config import PretrainConfig
from pgfsl.training.pretrain.trunk import ConvTrunk, Trunk

ORDER, VIEWS = range(2)  # each has its own random stream
PUBLISHED_SIZE, PUBLISHED_LOCAL_SIZE = 224, 96


class Batch(NamedTuple):
    pixels: list[Tensor]  # for each view, the global ones first: [images, 3, size, size]
    masks: Tensor  # [global views, images, grid, grid]
    noise: Tensor  # [views, images, branches]
    labels: Tensor  # [images]


class Views:
    """All that is random about an image follows from the seed, the epoch and its position."""

    def __init__(self, data: ImageSet, trunk: Trunk | ConvTrunk, config: PretrainConfig) -> None:
        recipe, preprocess = config.recipe, trunk.backbone.preprocess
        size, ibot = preprocess.size, recipe.objective == "ibot"
        self.data, self.seed, self.grid, self.preprocess = data, recipe.seed, trunk.grid, preprocess
        self.branches, self.decoded_size = len(trunk.drop_rates), 3 * size
        self.masked_views = 2 * ibot
        self.unmasked_epochs = config.ibot.unmasked_epochs

        def view(side: int, area: tuple[float, float], blur: float, solarise: float = 0) -> Compose:
            ibot = IBOTViewTransform(
                side,
                area,
                cj_strength=0.5 * recipe.colour,
                random_gray_scale=0.2 * recipe.colour,
                gaussian_blur=blur,
                sigmas=(0.1 * size / PUBLISHED_SIZE, 2 * size / PUBLISHED_SIZE),
                solarization_prob=solarise * recipe.colour,
                normalize=None,
            )
            return Compose([*ibot.transform.transforms[:-1], PILToTensor()])  # bytes, not floats

        large, small = (recipe.min_crop, 1.0), (0.05, recipe.min_crop)
        self.transforms = [view(size, large, blur=0.1, solarise=0.2)]
        if ibot and isinstance(trunk, Trunk):
            local = trunk.patch * round(size * PUBLISHED_LOCAL_SIZE / PUBLISHED_SIZE / trunk.patch)
            self.transforms.append(view(size, large, blur=1.0))
            self.transforms += [view(local, small, blur=0.5)] * config.ibot.local_views

    def batches(self, epoch: int, size: int) -> np.ndarray:
        """The positions of an epoch's images, ``[updates, size]``. A last few sit it out."""
        order = np.random.default_rng([self.seed, ORDER, epoch]).permutation(len(self.data))
        return order[: len(order) // size * size].reshape(-1, size)

    def __getitem__(self, key: tuple[int, Sequence[int]]) -> Batch:
        """The images at some positions in an epoch, with their pixels as bytes."""
        epoch, positions = key
        pixels, masks, noise = zip(*(self._draw(epoch, i) for i in positions), strict=True)
        views = [torch.stack(view) for view in zip(*pixels, strict=True)]
        labels = torch.from_numpy(self.data.labels[list(positions)])
        return Batch(views, torch.stack(masks, 1), torch.stack(noise, 1), labels)

    def on_device(self, batch: Batch, device: torch.device | str) -> Batch:
        """Moves a batch, and only then makes floats of its pixels, which are four times as big."""
        pixels = [self.preprocess.standardize(upload(view, device)) for view in batch.pixels]
        return Batch(pixels, *(upload(x, device) for x in batch[1:]))

    def _draw(self, epoch: int, position: int) -> tuple[list[Tensor], Tensor, Tensor]:
        seeds = np.random.SeedSequence([self.seed, VIEWS, epoch, position]).generate_state(3)
        seeders: tuple[Any, ...] = (
            torch.default_generator.manual_seed,
            np.random.seed,
            random.seed,
        )
        for seed_with, seed in zip(seeders, seeds.tolist(), strict=True):  # lightly uses all three
            seed_with(seed)
        image = self.data.images.load(position, self.decoded_size)
        masks = torch.zeros(self.masked_views, self.grid, self.grid, dtype=torch.bool)
        for mask in masks:
            if epoch > self.unmasked_epochs and random.random() < 0.5:
                mask.copy_(block_mask(self.grid, random.uniform(0.1, 0.5)))
        pixels = [transform(image) for transform in self.transforms]
        return pixels, masks, torch.rand(len(pixels), self.branches)


def block_mask(grid: int, ratio: float) -> Tensor:
    """Rectangles that cover up to ``ratio`` of the grid. They are smaller on a smaller grid."""
    count = max(1, round(ratio * grid**2))
    least = max(1, min(count, (grid // 3) ** 2))
    return random_block_mask_image((grid, grid), count, min_num_masks_per_block=least)
