"""What a method says of itself before it is built. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pgfsl.errors import InputError
from pgfsl.options import Options, option

OWN_TEXT = "backbone"  # as ``Needs.text``: the text tower that belongs to a CLIP backbone
# Names of feature sets.
GLOBAL = "global"  # the backbone's global tokens
PATCHES = "patches"  # its patch tokens
GRID = "grid"  # those averaged down to a few, which then stand in for them
COUNTS = "patch_counts"  # of each image, where its ``PATCHES`` are padded
LAYERS = "layers"  # its middle layers; those of a further backbone are ``<name>_layers``
CONCEPTS = "concepts"  # what ``Needs.concepts`` asks for
CLIP = "clip"  # the tokens of a further backbone, in the space of the class names

CLIP_B32, DINOV2_S = "ViT-B-32-quickgelu:openai", "vit_small_patch14_dinov2.lvd142m"
VARIANT_HELP = "The paper's equations (literal), or our best departure from them (tuned)."
TOP_L_HELP = "Support patches of a class that each query patch is matched with."
FEATURES_HELP = "A named feature set of the graph, to read in place of the backbone's tokens."
NETWORK_HELP = "A file from `pgfsl train-pilenet`, in place of the network that pgfsl ships."
PROMPT_HELP = "Template in which {} stands for the class name."
HIDDEN_HELP = "The width of the hidden layers."
NEIGHBOURS_HELP = "Nearest images that each is linked to."
ALPHA_HELP = "The share of a label that neighbours give."
BETA_HELP = "The sharpness of the kernel exp(-beta (1 - cos))."
BALANCED_HELP = "If transductive: take the classes to be equally frequent among the queries."
CENTRE_HELP = "Subtract the mean of the episode's images."
STEP_SIZE_HELP = "The learning rate within an episode."

Settings = Mapping[str, Any]
References = dict[str, tuple[str, dict[str, Any]]]  # by label, a method and its options


@dataclass(frozen=True)
class Needs:
    """What a method reads from a graph besides the backbone's global tokens.

    Args:
        patches: The backbone's patch tokens.
        text: The extractor that embeds the class names as ``graph.text``.
        prompts: Templates for the names, if not the extractor's own.
        text_optional: Whether the method also runs on data without names.
        backbones: Further ``(backbone, image size)`` by name, whose global tokens are ``x_<name>``.
        concepts: One of those names, of a CLIP model. Its tokens also come as ``x_concepts``,
            reduced to the directions in which the names of things differ.
        crop: Whether pictures are cropped as the backbone's own preprocessing does, or squashed.
        layers: The mean patch after each quarter of every transformer backbone's depth, as
            ``x_layers`` and ``x_<name>_layers``, each ``[images, 4, width]``.
        grid: The patch tokens averaged down to 6 x 6, if the backbone has a square of them.
        int8: Whether its accuracy holds with backbones in int8, so that ``auto`` may choose that.
    """

    patches: bool = False
    text: str | None = None
    prompts: tuple[str, ...] = ()
    text_optional: bool = False
    backbones: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)
    concepts: str | None = None
    crop: bool = True
    layers: bool = False
    grid: bool = False
    int8: bool = False


@dataclass(frozen=True)
class MethodOptions(Options):
    """A method without options. Subclass it as a frozen dataclass to give a method some."""

    def needs(self) -> Needs:
        """Returns what the method's graphs must hold."""
        return Needs()

    def references(self) -> References:
        """Returns the ``(method, options)`` to report beside this, by label.

        The first is the baseline. One that reads class names is left out where there are none.
        """
        return {"prototypes, cosine": ("protonet", {"metric": "cosine"})}

    def portable(self) -> Self:
        """Returns these options without any file that only gave the method its stored weights."""
        return self

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        """Chooses the method's own defaults.

        Args:
            given: The settings that the user gave.

        Returns:
            Values for any settings of a run.
        """
        return {}

    @classmethod
    def paper(cls, given: Settings) -> dict[str, Any]:
        """Chooses the settings of ``--preset paper``.

        Args:
            given: The settings that the user gave; ``"backbone"`` names an architecture.

        Returns:
            Values for any settings of a run.
        """
        raise InputError("--preset paper is for patsiml and prototypeformer.")

    @classmethod
    def upgraded(cls, stored: Settings, version: int) -> dict[str, Any]:
        """Migrates the options of a stored run or classifier.

        Args:
            stored: The options in the file, among any other settings.
            version: The file's format version.

        Returns:
            Settings with which today's method gives the answers that the file gave.
        """
        return dict(stored)


@dataclass(frozen=True)
class SmallNetworkOptions(MethodOptions):
    """The options of a method whose few weights need a higher learning rate than a run's."""

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        return {"lr": 1e-3}


@dataclass(frozen=True)
class ClipOptions(MethodOptions):
    """The options of a method that reads a frozen CLIP model and its embeddings of the names."""

    prompt: str | None = option(None, PROMPT_HELP)
    features: str | None = option(None, FEATURES_HELP)

    def needs(self) -> Needs:
        return Needs(text=OWN_TEXT, prompts=(self.prompt,) if self.prompt else ())

    @classmethod
    def defaults(cls, given: Settings) -> dict[str, Any]:
        if given.get("finetune"):
            raise InputError("This method reads a frozen CLIP model; leave out --finetune.")
        return {"backbone": CLIP_B32}


@dataclass(frozen=True)
class AdapterOptions(ClipOptions):
    """The options of a method that adds the support to CLIP's zero-shot logits, if it has names."""

    def needs(self) -> Needs:
        return replace(super().needs(), text_optional=True)

    def references(self) -> References:
        return super().references() | {"zero-shot": ("zeroshot", {"prompt": self.prompt})}
