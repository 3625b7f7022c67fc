"""The scikit-learn estimator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin

from pgfsl.classifier import editing, inference, storage
from pgfsl.classifier.answers import Answer
from pgfsl.classifier.evaluation import Evaluation, evaluate
from pgfsl.classifier.explain import Explanation, explain
from pgfsl.classifier.folders import open_model
from pgfsl.classifier.leave_one_out import Estimate
from pgfsl.classifier.model import Model, model_of
from pgfsl.classifier.options import Parameters
from pgfsl.classifier.pipeline import Pipeline
from pgfsl.classifier.unlabelled import Pile
from pgfsl.data.labels import as_labels
from pgfsl.errors import InputError, some
from pgfsl.methods.heads import embed

Names = Mapping[Any, str | Sequence[str]]
F = TypeVar("F", bound=Callable[..., Any])


class NotFittedError(exceptions.NotFittedError, InputError):
    """The classifier was used before ``fit``."""


def _with_aliases(method: F) -> F:
    """Lets ``X`` and ``y`` also be passed as ``images`` and ``labels``."""

    @wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        aliases = {"images": "X", "labels": "y"}
        return method(*args, **{aliases.get(key, key): value for key, value in keywords.items()})

    return call  # type: ignore[return-value]


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Classifies images from a few labelled examples, without training.

    Images (``X`` or ``images``) are paths, PIL images or arrays, in a sequence, a generator or a
    one-column DataFrame. Labels (``y`` or ``labels``) are all strings or all integers.

    Args:
        run: The folder of a trained run, whose method and backbone are used.
        backbone: A timm or open_clip model's name, a checkpoint file, or any ``nn.Module`` from
            pixels to ``[n, d]``, ``[n, tokens, d]`` or ``[n, d, h, w]``, which is left unchanged.
        image_size: The backbone's input size in pixels, if not its own.
        clip: The default method's second encoder, or ``"none"``.
        names: Whether the default method reads the class names.
        transductive: If True, the images of one call are classified together, on their graph.
        precision: Of the encoders: ``"auto"``, ``"int8"``, ``"bf16"`` or ``"fp32"``.
        device: By default the GPU, if there is one.
        method: Any method that needs no training classes, such as ``"protonet"``.
        options: That method's options, such as ``{"metric": "l2"}``.
        preprocess: Overrides the backbone's preprocessing, as ``"mean=0.5 std=0.5"`` does.
        class_names: As in :meth:`fit`. Given here, it reaches every fold of a cross-validation.

    Example:
        >>> images = np.stack([np.full((8, 8, 3), level, np.uint8) for level in (0, 255, 240)])
        >>> classifier = FewShotClassifier(method="protonet", backbone="test_vit:random")
        >>> classifier.fit(images[:2], ["night", "day"]).predict(images[2:]).tolist()
        ['day']
    """

    def __init__(
        self,
        run: str | Path | None = None,
        backbone: str | Path | torch.nn.Module | None = None,
        image_size: int | None = None,
        clip: str = Parameters.clip,
        names: bool = Parameters.names,
        transductive: bool = False,
        precision: str = "auto",
        device: str | None = None,
        *,
        method: str = Parameters.method,
        options: Mapping[str, Any] | None = None,
        preprocess: str | None = None,
        class_names: Names | None = None,
    ) -> None:
        self.run, self.backbone, self.image_size = run, backbone, image_size
        self.clip, self.names, self.transductive = clip, names, transductive
        self.precision, self.device, self.method = precision, device, method
        self.options, self.preprocess, self.class_names = options, preprocess, class_names

    @_with_aliases
    def fit(
        self,
        X: Any = (),
        y: Any = (),
        *,
        class_names: Names | None = None,
        name_only: Iterable[Any] = (),
        unlabelled: Any = None,
    ) -> Self:
        """Learns from these examples alone.

        Args:
            X: The images.
            y: One label per image.
            class_names: One description or several for a label, such as ``{7: "zucchini"}``.
                By default a label is its own name.
            name_only: The labels of further classes, which have no photos.
            unlabelled: A pile of images to learn from too, such as those that are to be sorted.

        Returns:
            This classifier.
        """
        model = Model(Pipeline.from_params(self.get_params(deep=False)))
        return self._add(model, X, y, class_names, name_only, unlabelled)

    @_with_aliases
    def partial_fit(
        self,
        X: Any = (),
        y: Any = (),
        classes: Any = None,
        *,
        class_names: Names | None = None,
        name_only: Iterable[Any] = (),
        unlabelled: Any = None,
    ) -> Self:
        """Adds examples, of known classes or new ones. A known photo takes its new label.

        Args:
            X: The new images. The earlier ones are not needed.
            y: One label per image.
            classes: Ignored; scikit-learn's callers pass it.
            class_names: As in :meth:`fit`.
            name_only: As in :meth:`fit`.
            unlabelled: More of them. The earlier ones are read from the feature cache.

        Returns:
            This classifier.
        """
        return self._add(
            replace(model_of(self), notes=()), X, y, class_names, name_only, unlabelled
        )

    def _add(
        self, model: Model, X: Any, y: Any, class_names: Names | None, extra: Any, pile: Any
    ) -> Self:
        labels, given = as_labels(y, known=model.classes), dict(class_names or {})
        extra = as_labels(extra, known={*model.classes, *labels})
        names, used = dict(self.class_names or {}) | given, {*model.classes, *labels, *extra}
        if not (names.keys() <= used or used <= names.keys()) and used <= set(range(len(names))):
            # cross_val_predict replaces each label by its position among the sorted labels.
            names, given = {c: names[label] for c, label in enumerate(sorted(names))}, {}
        pairs = zip(as_labels(list(names), known=used), names, strict=True)
        names = {c: names[key] for c, key in pairs if key in given or c in used - {*model.classes}}
        self.model_ = model.add(X, labels, names, extra, pile).refit()
        return self

    def remove(self, images: Any = (), *, classes: Iterable[Any] = ()) -> Self:
        """Removes examples or whole classes.

        Args:
            images: Examples: each the image itself, the path that it had, or ``label/file name``.
            classes: Labels.

        Returns:
            This classifier.
        """
        return self._edit(editing.remove, images, classes)

    def relabel(self, images: Any, labels: Any) -> Self:
        """Gives examples, and their copies, other labels.

        Args:
            images: Examples, as in :meth:`remove`.
            labels: One label for each, of a known class or a new one.

        Returns:
            This classifier.
        """
        return self._edit(editing.relabel, images, labels)

    def rename(self, labels: Mapping[Any, Any]) -> Self:
        """Renames classes. Those that get the same label become one class.

        Args:
            labels: The new label for each old one that is to change.

        Returns:
            This classifier.
        """
        return self._edit(editing.rename, labels)

    def forget_unlabelled(self) -> Self:
        """Returns this classifier, after dropping what it learned from unlabelled images."""
        return self._edit(lambda model: replace(model, pile=Pile()))

    def _edit(self, change: Callable[..., Model], *args: Any) -> Self:
        self.model_ = change(replace(self._model, notes=()), *args).refit()
        return self

    @_with_aliases
    def predict(self, X: Any, *, reject: bool = False) -> np.ndarray:
        """Labels images.

        Args:
            X: The images.
            reject: If True, return None for images that are unlike every class.

        Returns:
            The likeliest labels, ``[images]``.
        """
        labels = self.classes_.astype(object) if reject else self.classes_
        parts = [labels[:0]]
        for scored in inference.score(self._model, X):
            parts.append(labels[scored.logits.argmax(1).numpy()])
            if reject:
                parts[-1][(scored.strangeness > 1).numpy()] = None
        return np.concatenate(parts)

    @_with_aliases
    def predict_proba(self, X: Any) -> np.ndarray:
        """Gives calibrated probabilities.

        Args:
            X: The images.

        Returns:
            ``[images, classes]``, in the order of ``classes_``.
        """
        parts = [scored.logits.softmax(1) for scored in inference.score(self._model, X)]
        return torch.cat([torch.empty(0, len(self.classes_)), *parts]).numpy()

    @_with_aliases
    def strangeness(self, X: Any) -> np.ndarray:
        """Measures how far images are from every class.

        Args:
            X: The images.

        Returns:
            ``[images]``. An image is unfamiliar above 1. NaN if its class has no photos.
        """
        return torch.cat(
            [torch.empty(0), *(s.strangeness for s in inference.score(self._model, X))]
        ).numpy()

    @_with_aliases
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measures the accuracy.

        Args:
            X: The images.
            y: Their true labels, which are matched to ``classes_`` as ``1`` is to ``"1"``.
            sample_weight: A weight per image.

        Returns:
            The share of the images that get their label, from 0 to 1.
        """
        predicted = self.predict(X).tolist()
        labels = as_labels(y, len(predicted), known=(classes := self._model.classes))
        if len(labels) > 1 and set(labels).isdisjoint(classes):
            raise InputError(
                f"None of the labels, such as {labels[0]}, is a class: {some(classes)}."
            )
        pairs = zip(predicted, labels, strict=True)
        return float(np.average([given == true for given, true in pairs], weights=sample_weight))

    def evaluate(self, images: Any, labels: Any) -> Evaluation:
        """Tests on labelled images. Copies of the examples, and other classes, are left out.

        Args:
            images: The images.
            labels: Their true labels.

        Returns:
            The accuracy with an interval, the recall of each class, and the mistakes.
        """
        return evaluate(self._model, images, labels)

    @_with_aliases
    def transform(self, X: Any) -> np.ndarray:
        """Embeds images, so that a dot product is the mean of the encoders' cosines.

        Args:
            X: The images.

        Returns:
            Unit vectors, ``[images, d]``.
        """
        known, parts = self._model.examples.features, []
        for _, sets, errors in inference.features(self._model, X):
            inference.refuse_unreadable(errors)
            parts.append(embed(sets))
        return torch.cat(parts or [embed(known)[:0] if known else torch.empty(0, 0)]).numpy()

    def stream(
        self,
        images: Any,
        *,
        top_k: int = 1,
        reject: bool = False,
        max_strangeness: float = 1.0,
        coverage: float | None = None,
    ) -> Iterator[Answer]:
        """Answers in order and in bounded memory, going on past unreadable images.

        Args:
            images: The images.
            top_k: How many classes each answer lists.
            reject: If True, an unfamiliar image gets the label None.
            max_strangeness: An image is unfamiliar above this :meth:`strangeness`.
            coverage: Give each image a set of labels. This share of the sets hold the true one.

        Returns:
            One :class:`Answer` per image. ``pandas.DataFrame`` takes them as they are.
        """
        return inference.answers(self._model, images, top_k, reject, max_strangeness, coverage)

    def explain(self, image: Any, *, top_k: int = 3, examples: Path | None = None) -> Explanation:
        """Shows which patches of an image speak for its likeliest classes, beside an example.

        Args:
            image: One image.
            top_k: How many classes.
            examples: A folder to look for the examples in, if they have moved since ``fit``.

        Returns:
            The matches, which can be drawn.
        """
        return explain(self._model, image, top_k, examples)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        array = np.array(classes := self._model.classes)
        return np.array(classes, object) if array.dtype.kind == "f" else array  # beyond int64

    @property
    def estimate_(self) -> Estimate:
        """The leave-one-out accuracy and the commonest confusions."""
        return self._model.estimate

    @property
    def notes_(self) -> tuple[str, ...]:
        """What a user should know of the last fit, such as which examples were relabelled."""
        return self._model.notes

    def summary(self) -> dict[str, Any]:
        """Returns the method, the examples per class, and the weight that the names earned."""
        return self._model.summary()

    def save(self, path: str | Path, *, pictures: bool | None = None) -> None:
        """Writes one file, which needs neither the examples nor a run's folder.

        Args:
            path: An existing file is replaced only if it is a classifier.
            pictures: Whether to embed a thumbnail of each example, for :meth:`explain` on other
                machines. By default, only those that were loaded from a file are kept.
        """
        storage.save(path, self._model, self.get_params(), pictures)

    @classmethod
    def load(cls, path: str | Path, **params: Any) -> Self:
        """Reads a saved classifier.

        Args:
            path: The file.
            **params: ``transductive``, ``precision`` or ``device``; and ``backbone`` if that was
                a module. The file has the module's weights, but not its code.

        Returns:
            The fitted classifier.
        """
        return cls._of(*storage.load(path, params))

    @classmethod
    def open(cls, source: str | Path, *, unlabelled: Any = None, **params: Any) -> Self:
        """Fits on the training split of a folder or a table of labels, or loads any other file.

        Args:
            source: The folder or file.
            unlabelled: As in :meth:`fit`.
            **params: Parameters, and a table's ``root``, ``label_column`` and ``path_column``.

        Returns:
            The fitted classifier.
        """
        opened = open_model(Path(source).expanduser(), params, unlabelled=unlabelled)
        return cls._of(opened.model, opened.params)

    @classmethod
    def _of(cls, model: Model, params: dict[str, Any]) -> Self:
        classifier = cls().set_params(**params)
        classifier.model_ = model
        return classifier

    @property
    def _model(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFittedError("This classifier has no examples yet; call fit first.")
        return model_of(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a file does, so it too has no pictures or paths of examples."""
        packed = {"model_": storage.pack(self.model_, {})} if hasattr(self, "model_") else {}
        return vars(self) | packed

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "model_" in state:
            self.model_ = storage.unpack(*state["model_"])[0]
