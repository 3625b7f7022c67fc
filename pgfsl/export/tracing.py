"""Writing a classifier as one ONNX model, from pixels to probabilities."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgfsl import __version__
from pgfsl.classifier.model import Model, model_of
from pgfsl.encoders.encoder import as_grid
from pgfsl.errors import InputError
from pgfsl.export import format
from pgfsl.export.resizing import resize
from pgfsl.export.running import ExportedClassifier
from pgfsl.files import atomic
from pgfsl.lazy import import_extra
from pgfsl.methods.episode_head import EpisodeHead
from pgfsl.methods.options import CONCEPTS, GRID, LAYERS, PATCHES

MAX_BYTES = 2_100_000_000  # protobuf's limit on a file is 2 GiB
TOLERANCE = 1e-2  # between torch's outputs and the model's; a pixel may round the other way


class Whole(torch.nn.Module):
    """A fitted classifier, from bytes ``[n, h, w, 3]`` to probabilities and strangeness."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.head, self.plan = model, model.lone_head(), model.pipeline.extractor.plan()
        self.backbones = torch.nn.ModuleList(encoder.backbone for encoder in self.plan)
        self.concept_filter = model.pipeline.extractor.concept_filter
        _ = model.text, model.has_photos  # worked out now, and not while tracing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pipeline = self.model.pipeline
        sets: dict[str, Tensor] = {}
        for encoder, kinds in self.plan.items():
            preprocess = encoder.backbone.preprocess
            pixels = preprocess.standardize(resize(images, preprocess))
            tokens = encoder.backbone.tokens(pixels, layers=LAYERS in kinds.values())
            if GRID in kinds.values():
                tokens[GRID] = as_grid(tokens[PATCHES])
            sets |= {name: tokens[kind] for name, kind in kinds.items()}
        if self.concept_filter is not None:
            sets[CONCEPTS] = sets[str(pipeline.needs.concepts)] @ self.concept_filter
        sets = {name: sets[name] for name in pipeline.sets or sets}
        logits, strangeness = self.model.judge(self.head(sets), sets)
        return logits.softmax(1), strangeness


def export_onnx(classifier: Any, path: str | Path) -> None:
    """Writes one ONNX model, with the resizing, encoders, head and calibration inside.

    The model works in float32, and answers each image alone. It is tried on ONNX Runtime, and saved
    only if it agrees with the classifier.

    Args:
        classifier: A fitted `pgfsl.FewShotClassifier`, whose method has a head.
        path: Ends in ``.onnx``. An existing file is replaced only if pgfsl exported it.
    """
    format.check_target(path := Path(path).expanduser())
    import_extra("onnxscript", extra="onnx", purpose="Exporting")
    model = model_of(classifier).configured({"precision": "fp32", "device": "cpu"})
    if not model.classes:
        raise InputError("This classifier has no examples yet; call fit first.")
    whole = Whole(model)
    if isinstance(whole.head, EpisodeHead):
        raise InputError(
            f"{model.pipeline.method} has no head, since it needs the whole episode's graph for "
            "each answer, so it cannot be exported. The default method can."
        )
    if (size := sum(x.nbytes for x in whole.state_dict().values())) > MAX_BYTES:
        raise InputError(f"Its weights take {size / 1e9:.1f} GB, and an ONNX file holds 2.1 GB.")
    with atomic(path) as scratch:
        _save(_traced(whole), model, scratch)
        trial = _trial_images(3, 75, 50)
        with torch.no_grad():
            pairs = zip(ExportedClassifier(scratch)(trial.numpy()), whole(trial), strict=True)
        if not all(np.allclose(a, b, TOLERANCE, TOLERANCE, equal_nan=True) for a, b in pairs):
            raise InputError(f"In ONNX this classifier gives other answers; {path} is not written.")


def _traced(whole: Whole) -> Any:
    sizes = {0: "n", 1: "height", 2: "width"}
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                whole.eval(),
                (_trial_images(2, 40, 60),),
                input_names=[format.INPUT],
                output_names=format.OUTPUTS,
                dynamic_shapes=(sizes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise InputError(f"torch cannot turn this classifier into ONNX: {reason}") from error
    assert program is not None
    return program.model


def _save(graph: Any, model: Model, path: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(graph)  # stack traces, with the paths of the user's folders
    encoders = model.pipeline.extractor.encoders.values()
    header = {"format": format.KIND, "version": format.VERSION}
    header["decoded_size"] = max(encoder.backbone.preprocess.decoded_size for encoder in encoders)
    graph.metadata_props.update(classes=json.dumps(model.classes), pgfsl=json.dumps(header))
    graph.ir_version, graph.producer_name = format.IR_VERSION, format.PRODUCER
    graph.producer_version = __version__
    onnx_ir.save(graph, path, format="protobuf")


def _trial_images(count: int, height: int, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, height, width, 3), generator=generator, dtype=torch.uint8)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs and warns of its own workings, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
