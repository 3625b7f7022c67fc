"""Every setting of pretraining. Imports no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pgfsl.errors import InputError, some
from pgfsl.options import Options, option
from pgfsl.training.config import MAX_SEED, DataOptions, Preset

SMALL_VIT = {
    "arch": "vit_tiny_patch16_224",
    "image_size": 32,
    "patch_size": 8,
    "width": 96,
    "depth": 3,
}
CONV_NETS = ("conv4", "resnet12")  # they have no patches to mask, so they learn from labels
HEAD_CHANNELS = 32  # of each attention head, when --width is given


@dataclass(frozen=True)
class Architecture(Options):
    arch: str | None = option(
        None, "A timm ViT or Swin, conv4 or resnet12; by default a small ViT for 32 px."
    )
    image_size: int | None = option(
        None, "Input size in pixels, if not the architecture's own.", minimum=8, maximum=2048
    )
    patch_size: int | None = option(None, "Replaces a ViT's patch size.", minimum=2, maximum=64)
    width: int | None = option(
        None, "Replaces a ViT's channels; a multiple of 32.", minimum=HEAD_CHANNELS, maximum=2048
    )
    depth: int | None = option(None, "Replaces a ViT's number of layers.", minimum=1, maximum=48)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arch is None:
            self.fill(**SMALL_VIT)
        if self.arch in CONV_NETS and (self.patch_size or self.width or self.depth):
            raise InputError(f"--patch-size, --width and --depth are for ViTs, not {self.arch}.")
        if self.width and self.width % HEAD_CHANNELS:
            raise InputError(f"--width must be a multiple of {HEAD_CHANNELS}, not {self.width}.")


@dataclass(frozen=True)
class Recipe(Options):
    objective: Literal["ibot", "supervised"] = option(
        "ibot", "Masked self-distillation, or classifying the training classes."
    )
    epochs: int = option(30, "0 saves the random start.", minimum=0, maximum=100_000)
    batch_size: int = option(64, "Images per update, over all processes.", minimum=1)
    lr: float = option(4e-3, "AdamW's top learning rate for 256 images per update.", minimum=0)
    warmup_epochs: int = option(2, "Epochs in which the learning rate rises.", minimum=0)
    weight_decay: float = option(0.04, "On matrices only, at the start.", minimum=0)
    final_weight_decay: float = option(0.04, "The same at the end.", minimum=0)
    drop_path: float = option(0.0, "Chance of skipping the last layer.", minimum=0, maximum=0.9)
    min_crop: float = option(
        0.4, "Least area of a global view, and most of a local one.", minimum=0.05, maximum=1
    )
    colour: float = option(
        0.5, "Strength of jitter, greying and solarising; 1 is iBOT's.", minimum=0, maximum=2
    )
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto", "bf16 is mixed precision; auto picks it on devices that have it natively."
    )
    seed: int = option(0, "Draws the weights, batches and views.", minimum=0, maximum=MAX_SEED)


@dataclass(frozen=True)
class IBOTOptions(Options):
    local_views: int = option(0, "iBOT: small views beside the two global.", minimum=0, maximum=32)
    head_width: int = option(256, "iBOT: the head's hidden channels.", minimum=4, maximum=8192)
    head_outputs: int = option(512, "iBOT: the head's outputs.", minimum=2, maximum=65_536)
    momentum: float = option(0.98, "iBOT: the teacher's, at the start.", minimum=0, maximum=1)
    teacher_temp: float = option(
        0.04, "iBOT: the teacher's temperature after 30 epochs.", minimum=0.001, maximum=1
    )
    unmasked_epochs: int = option(0, "iBOT: epochs before masking starts.", minimum=0)


@dataclass(frozen=True)
class Loading(Options):
    """Not saved, since no result depends on it beyond rounding."""

    micro_batch: int = option(64, "Most images that a process holds at once.", minimum=1)


GROUPS: tuple[type[Options], ...] = (Preset, DataOptions, Architecture, Recipe, IBOTOptions)


@dataclass(frozen=True)
class PretrainConfig:
    preset: Preset
    data: DataOptions
    model: Architecture
    recipe: Recipe
    ibot: IBOTOptions

    @classmethod
    def resolve(cls, given: Mapping[str, Any], dataset: str) -> Self:
        """``given`` settings come first, then the preset's for that ``dataset``, then defaults."""
        if unknown := given.keys() - {d.name for group in GROUPS for d in group.declared()}:
            raise InputError(f"Pretraining has no setting {some(sorted(unknown))}.")
        preset = paper(dataset, given.get("arch")) if given.get("preset") else {}
        settings = preset | {key: value for key, value in given.items() if value is not None}
        if settings.get("arch") in CONV_NETS:
            if settings.get("objective") == "ibot":
                raise InputError(f"iBOT masks patches, which {settings['arch']} does not have.")
            settings["objective"] = "supervised"
        return cls(*(group.pick(settings) for group in GROUPS))  # type: ignore[arg-type]

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for group in asdict(self).values() for key, value in group.items()}


def paper(dataset: str, arch: str | None) -> dict[str, Any]:
    """iBOT's recipe, with the few-shot paper's batch, epochs and image sizes."""
    swin, dataset = "swin" in (arch or ""), dataset.lower()
    return {
        "arch": "vit_small_patch16_224",
        "image_size": 84 if dataset.startswith(("cifar", "fc100")) and not swin else 224,
        "epochs": 800 if swin or dataset.startswith("tiered") else 1600,
        "batch_size": 512,
        "lr": 5e-4,
        "warmup_epochs": 10,
        "weight_decay": 0.04,
        "final_weight_decay": 0.4,
        "drop_path": 0.1,
        "min_crop": 0.25,
        "colour": 1.0,
        "local_views": 10,
        "head_width": 2048,
        "head_outputs": 8192,
        "momentum": 0.996,
        "teacher_temp": 0.07,
        "unmasked_epochs": 50 if swin else 0,
    }
