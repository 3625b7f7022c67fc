"""Every setting of a run. Imports no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pgfsl.errors import InputError, some
from pgfsl.methods.options import MethodOptions
from pgfsl.methods.registry import method_options
from pgfsl.options import Options, option

MAX_SEED = 2**32 - 1
MAX_EPISODES = 1_000_000
QUERIES = 15  # per class; also in training and validation where the test has all


@dataclass(frozen=True)
class DataOptions(Options):
    data: str | None = option(None, "A benchmark's name, a folder or a CSV; else the built-in set.")
    root: str | None = option(None, "A benchmark's folder, or where a CSV's paths start.")
    label_column: str | None = option(None, "The column of a label table that holds the labels.")
    path_column: str | None = option(None, "The column of a label table that holds the paths.")
    max_per_class: int | None = option(None, "Use at most this many images per class.", minimum=1)
    mosaics: bool = option(False, "Put each image in a 2 x 2 picture with three of other classes.")
    split_seed: int = option(0, "Divides classes that come unsplit.", minimum=0, maximum=MAX_SEED)


@dataclass(frozen=True)
class EncoderOptions(Options):
    backbone: str = option(
        "vit_small_patch16_224.dino", "A timm model, an open_clip MODEL[:TAG], or a checkpoint."
    )
    image_size: int | None = option(
        None, "Input size in pixels, if not the backbone's own.", minimum=8, maximum=2048
    )
    preprocess: str | None = option(
        None,
        "Replaces the backbone's own: 'imagenet', or 'mean=0.5 std=0.5 crop_pct=1'.",
    )
    precision: Literal["auto", "int8", "bf16", "fp32"] = option(
        "auto",
        "Of the backbone and patch matching. auto is bf16 on devices that have it, and int8 for "
        "fusion's encoders on x86.",
    )


@dataclass(frozen=True)
class Protocol(Options):
    way: int | Literal["all"] = option(5, "Classes per episode, or all of them at once.", minimum=2)
    shot: int = option(1, "Support images per class.", minimum=1)
    queries: int | Literal["all"] = option(
        QUERIES, "Query images per class, or all test images of all classes at once.", minimum=1
    )
    max_way: int | None = option(None, "Draw each episode's ways from --way to this.", minimum=2)
    max_shot: int | None = option(None, "Draw each class's shots from --shot to this.", minimum=1)
    imbalance: float | None = option(
        None, "Share the queries among classes by a Dirichlet of this concentration.", minimum=0.01
    )
    unlabelled: int = option(0, "Further images per class, without labels.", minimum=0)
    distractors: int = option(0, "Further classes, of unlabelled images alone.", minimum=0)
    episodes: int = option(1000, "Test episodes.", minimum=1, maximum=MAX_EPISODES)
    seed: int = option(0, "Draws the episodes.", minimum=0, maximum=MAX_SEED)
    split: Literal["test", "val", "all"] = option("test", "The classes to report on.")
    skip_seen: bool = option(False, "Leave out classes that the weights were trained on.")
    other_classes: bool = option(
        False, "Classes named like ones that the weights were trained on are other classes."
    )
    replay: str | None = option(None, "Test on the episodes in a run's episodes.json.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_way and (self.way == "all" or self.max_way < self.way):
            raise InputError(f"--max-way {self.max_way} is below --way {self.way}.")
        if self.max_shot and self.max_shot < self.shot:
            raise InputError(f"--max-shot {self.max_shot} is below --shot {self.shot}.")
        varied = self.max_shot or self.imbalance or self.unlabelled or self.distractors
        if self.queries == "all" and not self.replay and (self.way != "all" or varied):
            raise InputError(
                "--queries all tests every image of every class, so it takes no other --way than "
                "all, and no --max-shot, --imbalance, --unlabelled or --distractors."
            )


@dataclass(frozen=True)
class Recipe(Options):
    epochs: int = option(20, "Most epochs; each ends with validation.", minimum=0, maximum=100_000)
    train_episodes: int = option(200, "Episodes per epoch.", minimum=1, maximum=MAX_EPISODES)
    batch_episodes: int = option(4, "Episodes per update, over all processes.", minimum=1)
    val_episodes: int = option(300, "Validation episodes.", minimum=1, maximum=MAX_EPISODES)
    patience: int = option(3, "Stop after this many epochs without gain; 0 never does.", minimum=0)
    train_data: str | None = option(None, "Train and validate on this data, and test on --data.")
    train_way: int | None = option(None, "Training ways, if not --way.", minimum=2)
    train_shot: int | None = option(None, "Training shots, if not --shot.", minimum=1)
    train_queries: int | None = option(None, "Training queries, if not --queries.", minimum=1)
    train_seed: int | None = option(
        None, "Seeds weights and training episodes, if not --seed.", minimum=0, maximum=MAX_SEED
    )
    lr: float = option(2e-4, "AdamW's learning rate.", minimum=0)
    weight_decay: float = option(0.05, "AdamW's weight decay, on matrices only.", minimum=0)
    schedule: Literal["cosine", "constant"] = option("constant", "Of the learning rates.")
    cosine_period: int | None = option(
        None, "Updates from the cosine's top to its bottom, if not the whole run.", minimum=1
    )
    finetune: bool = option(False, "Train the backbone with the head.")
    backbone_lr: float = option(
        1e-5, "The backbone's learning rate; by default 0.001 if its weights are random.", minimum=0
    )
    augment: bool = option(True, "When fine-tuning, crop, flip and jitter training images.")
    grad_checkpointing: bool = option(False, "When fine-tuning, trade time for memory.")


@dataclass(frozen=True)
class Preset(Options):
    preset: Literal["paper"] | None = option(None, "The paper's equations, backbone and recipe.")


@dataclass(frozen=True)
class Runtime(Options):
    """Where and how the work is done. Not saved, since no result depends on it beyond rounding."""

    device: str | None = option(None, "cpu, cuda, cuda:1, ...; by default the GPU if there is one.")
    workers: int | None = option(
        None,
        "Processes that decode and augment training images ahead of the device. By default none "
        "on a CPU, and one per spare core, up to 16, for a GPU.",
        minimum=0,
        maximum=256,
    )
    explicit_edges: bool = option(False, "List every edge and pass messages along them. Slow.")


GROUPS: tuple[type[Options], ...] = (Preset, DataOptions, EncoderOptions, Protocol, Recipe)


@dataclass(frozen=True)
class RunConfig:
    """A method's name, and every setting of its run by group."""

    method: str
    options: MethodOptions
    preset: Preset
    data: DataOptions
    encoder: EncoderOptions
    protocol: Protocol
    recipe: Recipe

    @classmethod
    def of(cls, method: str, settings: Mapping[str, Any]) -> Self:
        """The config with exactly these settings, and each field's own default for the rest."""
        groups = (method_options(method), *GROUPS)
        names = [declared.name for group in groups for declared in group.declared()]
        if clashes := {name for name in names if names.count(name) > 1}:
            raise InputError(f"{method}'s option {some(clashes)} has the name of a run's setting.")
        if unknown := settings.keys() - names:
            raise InputError(f"{method} has no setting {some(sorted(unknown))}.")
        return cls(method, *(group.pick(settings) for group in groups))  # type: ignore[arg-type]

    @classmethod
    def resolve(
        cls, method: str, given: Mapping[str, Any], *, architecture: str | None = None
    ) -> Self:
        """``given`` settings come first, then the preset's, then the method's defaults."""
        options = method_options(method)
        counted = {k: QUERIES if (k, v) == ("queries", "all") else v for k, v in given.items()}
        settings = options.defaults(counted)
        if given.get("preset"):
            settings |= options.paper({**counted, "backbone": architecture or ""})
        return cls.of(method, settings | dict(given))

    @property
    def settings(self) -> dict[str, Any]:
        groups = self.options, self.preset, self.data, self.encoder, self.protocol, self.recipe
        return {key: value for group in groups for key, value in asdict(group).items()}

    @property
    def train_seed(self) -> int:
        return self.protocol.seed if self.recipe.train_seed is None else self.recipe.train_seed
