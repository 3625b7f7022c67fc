"""Backbone files: pgfsl's own, written by pretraining and fine-tuning, and iBOT's."""

import io
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pgfsl.encoders.backbone import (
    Backbone,
    ClipBackbone,
    ConvBackbone,
    ModuleBackbone,
    TimmBackbone,
    trial_pixels,
)
from pgfsl.encoders.building import seeded
from pgfsl.encoders.copying import float_copy
from pgfsl.encoders.ibot_files import ibot_positions, read_ibot
from pgfsl.encoders.names import RANDOM
from pgfsl.encoders.preprocess import Preprocess
from pgfsl.encoders.seen import Seen
from pgfsl.encoders.weight_files import is_torch_file, mismatches
from pgfsl.errors import InputError
from pgfsl.files import tensor_header
from pgfsl.tensor_files import read_tensors, write_tensors

VERSION = 2  # added ``visible_size``, the libraries "pgfsl" and "module", and more options
LIBRARIES: dict[str, Any] = {"timm": TimmBackbone, "open_clip": ClipBackbone, "pgfsl": ConvBackbone}
MODULE = "module"  # in place of a library: the user's own code, which is not saved
TRIAL_TOLERANCE = 0.01  # of the norm: far above the rounding of another machine


def save_backbone(backbone: Backbone, path: str | Path) -> None:
    """Writes the weights with all that is needed to use them, for ``--backbone FILE``.

    Args:
        backbone: From :func:`load_backbone`. Of a user's own module only the weights are saved.
        path: A new file, or a backbone file to replace.
    """
    library = next((name for name, kind in LIBRARIES.items() if type(backbone) is kind), MODULE)
    header: dict[str, Any] = {
        "library": library,
        "architecture": backbone.architecture,
        "options": backbone.options,
        "preprocess": asdict(backbone.preprocess),
        "seen": backbone.seen.to_json(),
    }
    if library == MODULE:
        header["trial"] = trial_output(float_copy(backbone))
    write_tensors(path, backbone.model.state_dict(), header, kind="backbone", version=VERSION)


def needs_module(source: str | Path | bytes) -> bool:
    """Returns whether a backbone was saved from a user's module, and so needs ``module=``.

    Args:
        source: A backbone's name, its file, or the file's bytes.
    """
    return (_own_header(source) or {}).get("library") == MODULE


def load_checkpoint(
    path: Path, image_size: int | None, preprocess: str | None, module: Any
) -> Backbone:
    """The backbone in a file. At another ``image_size``, a timm model's positions are resampled."""
    if foreign := is_torch_file(path) or _own_header(path) == {}:
        weights, header = read_ibot(path, image_size, preprocess)
    else:
        weights, header = read_tensors(path, kind="backbone", version=VERSION)
    architecture, saved = header["architecture"], Preprocess(**header["preprocess"])
    size = image_size or saved.size
    if header["library"] != MODULE:
        build = LIBRARIES[header["library"]]
        backbone = build(f"{architecture}:{RANDOM}", size, **header["options"])
    elif module is None:
        raise InputError(
            f"These are the weights of your own {architecture} module, whose code is not saved. "
            "Give the module again, from Python."
        )
    else:
        is_backbone = isinstance(module, Backbone)
        backbone = float_copy(module) if is_backbone else ModuleBackbone(module, size)
    if foreign or size != saved.size:
        weights = _adapted(weights, backbone.model, header.get("ibot_positions", False))
    if faults := mismatches(weights, backbone.model.state_dict()):
        advice = f" It was trained at {saved.size} px." if size != saved.size else ""
        advice = " Name its architecture too, as ARCHITECTURE:FILE." if foreign else advice
        if header["library"] == MODULE:
            raise InputError(f"The weights of {architecture} do not fit this module: {faults}.")
        raise InputError(f"{path} does not fit {architecture} at {size} px: {faults}.{advice}")
    backbone.model.load_state_dict(weights)
    backbone.preprocess, backbone.text_tower = saved.resized(size), None
    if "trial" in header and size == saved.size:
        check_trial(backbone, header["trial"], architecture)
    backbone.name, backbone.seen = str(path), Seen.from_json(header["seen"])
    return backbone


def check_trial(backbone: Backbone, stored: list[list[float]], name: str) -> None:
    """Refuses a module whose `trial_output` is not the one that was stored for ``name``."""
    then, now = torch.tensor(stored), torch.tensor(trial_output(backbone))
    if then.shape != now.shape or (then - now).norm() > TRIAL_TOLERANCE * then.norm():
        raise InputError(
            f"With the saved weights, this module gives other features than {name} "
            "did. Give the module that was saved, with the same code."
        )


def trial_output(backbone: Backbone) -> list[list[float]]:
    """Part of the global tokens of two fixed images. It stands for the code that no file holds."""
    with backbone.trying(), seeded(0):
        pooled = backbone(trial_pixels(backbone.preprocess.size))[0].float()
    return pooled[:, :: max(1, pooled.size(1) // 64)].tolist()


def _own_header(source: str | Path | bytes) -> dict[str, Any] | None:
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            return tensor_header(file)
    except OSError:  # it is a name
        return None


def _adapted(weights: dict[str, Tensor], model: Any, as_ibot: bool) -> dict[str, Tensor]:
    """``weights`` under timm's names, with positions for the model's grid."""
    from timm.layers import resample_abs_pos_embed
    from timm.models import swin_transformer, vision_transformer

    try:
        if isinstance(model, swin_transformer.SwinTransformer):
            with warnings.catch_warnings(action="ignore"):  # of the speed of timm's resizing
                return swin_transformer.checkpoint_filter_fn(weights, model)
        if isinstance(model, vision_transformer.VisionTransformer):
            prefix = 0 if model.no_embed_class else model.num_prefix_tokens
            old, new = weights["pos_embed"], model.patch_embed.grid_size
            if as_ibot:
                return weights | {"pos_embed": ibot_positions(old, new[0])}
            return weights | {"pos_embed": resample_abs_pos_embed(old, new, None, prefix)}
    except (KeyError, AttributeError, RuntimeError, IndexError):
        pass  # they are not this model's weights, and `mismatches` says how
    return weights
