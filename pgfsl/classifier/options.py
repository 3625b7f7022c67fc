"""The classifier's parameters. Imports no torch."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from pgfsl.data.scan import is_table
from pgfsl.errors import InputError, some
from pgfsl.files import stored_format
from pgfsl.methods.registry import DEFAULT_METHOD, method_options
from pgfsl.options import Options, option
from pgfsl.training.config import EncoderOptions, Runtime

RUNTIME = ("transductive", "precision", "device")  # may be changed after fitting
TABLE_OPTIONS = ("root", "label_column", "path_column")
_DEFAULT = method_options(DEFAULT_METHOD)


def _as_in(group: Any, name: str, **changes: Any) -> Any:
    """A field like that of another group of options."""
    field = next(field for field in fields(group) if field.name == name)
    return option(**{"default": field.default, **field.metadata, **changes})


@dataclass(frozen=True)
class Parameters(Options):
    """The parameters of :class:`FewShotClassifier` that are also command-line flags."""

    method: str = option(DEFAULT_METHOD, "Any method that needs no training classes.")
    run: str | None = option(None, "The folder of a trained run, whose method is used instead.")
    backbone: str | None = _as_in(EncoderOptions, "backbone", default=None)
    image_size: int | None = _as_in(EncoderOptions, "image_size")
    preprocess: str | None = _as_in(EncoderOptions, "preprocess")
    clip: str = _as_in(_DEFAULT, "clip")
    names: bool = _as_in(_DEFAULT, "names")
    transductive: bool = option(False, "Classify all the images together, on their graph.")
    precision: Literal["auto", "int8", "bf16", "fp32"] = _as_in(EncoderOptions, "precision")
    device: str | None = _as_in(Runtime, "device")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run is not None and (extra := self.changed().keys() - {"run", *RUNTIME}):
            raise InputError(f"A run has its own backbone and method; leave out {some(extra)}.")

    def changed(self) -> dict[str, Any]:
        """The parameters that differ from their defaults."""
        return {
            key: value for key, value in vars(self).items() if value != getattr(Parameters, key)
        }


def holds_examples(path: Path) -> bool:
    """Whether ``path`` is a folder or a table of labels, and not a saved classifier."""
    return path.is_dir() or (is_table(path.name) and stored_format(path) != "classifier")
