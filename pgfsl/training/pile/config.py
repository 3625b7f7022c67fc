"""The settings of training the pile network. Imports no torch."""

from dataclasses import dataclass

from pgfsl.methods.options import CLIP_B32
from pgfsl.options import Options, option
from pgfsl.training.config import MAX_SEED


@dataclass(frozen=True)
class PileRecipe(Options):
    backbone: str | None = option(None, "The first encoder, if not the classifier's default.")
    image_size: int | None = option(None, "Its input size in pixels.", minimum=8, maximum=2048)
    clip: str = option(CLIP_B32, "The second encoder, an open_clip MODEL[:TAG]; or none.")
    epochs: int = option(8, "Epochs.", minimum=1, maximum=100_000)
    train_episodes: int = option(1000, "Episodes per epoch.", minimum=1, maximum=1_000_000)
    lr: float = option(4e-3, "AdamW's top learning rate.", minimum=0)
    max_per_class: int = option(60, "Use at most this many images per class.", minimum=2)
    max_pile: int = option(800, "Most images in a training pile.", minimum=1, maximum=4096)
    mosaics: int = option(200, "Cluttered pictures made of each dataset, for the gate.", minimum=0)
    seed: int = option(0, "Draws the weights and the episodes.", minimum=0, maximum=MAX_SEED)
