"""Answering with an exported model. Imports no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pgfsl.classifier.answers import Answer, check_limits
from pgfsl.data.images import as_images
from pgfsl.errors import InputError
from pgfsl.export.format import INPUT, KIND, VERSION
from pgfsl.files import check_format
from pgfsl.ops.runtime import open_session
from pgfsl.progress import progress

FEW_IMAGES = 25
MIN_PROGRESS = 256  # images


class ExportedClassifier:
    """A model from `export_onnx`, on ONNX Runtime's CPU provider.

    Args:
        path: The ``.onnx`` file.
        optimize: Whether ONNX Runtime rewrites the model first. With the default encoders that
            takes a second, and pays for itself after 25 images.

    Attributes:
        classes: The labels, in the order of the probabilities.
    """

    def __init__(self, path: str | Path, *, optimize: bool = True) -> None:
        try:
            self._session = open_session(path, optimize=optimize)
            metadata = self._session.get_modelmeta().custom_metadata_map
            header = json.loads(metadata.get("pgfsl", "null"))
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise InputError(f"{path} is not a readable {KIND}.") from error
        check_format(path, header, kind=KIND, version=VERSION)
        self.classes, self._decoded_size = json.loads(metadata["classes"]), header["decoded_size"]

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """Returns the probabilities ``[n, classes]`` and the strangeness ``[n]``.

        Args:
            images: RGB bytes, ``[n, height, width, 3]``.
        """
        return self._session.run(None, {INPUT: images})

    def stream(
        self, images: Any, *, top_k: int = 1, reject: bool = False, max_strangeness: float = 1.0
    ) -> Iterator[Answer]:
        """Answers as `pgfsl.FewShotClassifier.stream` does, and reads files in the same way.

        Args:
            images: Paths, PIL images or arrays.
            top_k: How many classes each answer lists.
            reject: If True, an unfamiliar image gets the label None.
            max_strangeness: An image is unfamiliar above this.

        Yields:
            One answer per image, going on past unreadable ones.
        """
        check_limits(top_k, max_strangeness)
        total = len(images := as_images(images))
        with progress("Classifying" if total > MIN_PROGRESS else None, total, unit="image") as bar:
            for i in range(total):
                try:
                    picture = np.asarray(images.load(i, self._decoded_size))
                except InputError as error:
                    yield Answer(images.name(i), error=str(error))
                else:
                    (p,), (strangeness,) = self(picture[None])
                    top = [(self.classes[c], float(p[c])) for c in np.argsort(-p)[:top_k]]
                    limits = reject, max_strangeness
                    yield Answer.of(images.name(i), top, float(strangeness), *limits)
                bar.update()
