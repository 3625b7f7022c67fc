"""``pgfsl run`` as a function."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from pgfsl.data import Features, ImageSet
from pgfsl.data.graphs import holds_graphs
from pgfsl.data.replay import save_episodes
from pgfsl.encoders import Extractor, Seen
from pgfsl.errors import InputError
from pgfsl.experiments.entries import Entry, Source, references, require_names
from pgfsl.experiments.figures import save_figures
from pgfsl.experiments.scoring import Scores, score
from pgfsl.experiments.settings import Given
from pgfsl.experiments.sources import source_key
from pgfsl.experiments.splits import Splits, load_data, whole_classes, with_training_data
from pgfsl.methods.registry import is_builtin
from pgfsl.training import runs
from pgfsl.training.checkpoint import History
from pgfsl.training.episodic import Episodic
from pgfsl.training.evaluate import accuracies, predict
from pgfsl.training.finetune import Finetuner
from pgfsl.training.folder import Claim, Config
from pgfsl.training.graph_encoders import GraphExtractor, GraphFinetuner
from pgfsl.training.loop import best_epoch
from pgfsl.training.processes import Processes
from pgfsl.training.seeds import seeded


def run(
    method: str,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    figures: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Encodes, trains, selects on validation classes, tests, and saves a run folder.

    Args:
        method: A registered method's name.
        out: The run folder; by default a new one under ``runs``. An unfinished one resumes.
        overwrite: Whether to replace another run in that folder, once this one has succeeded.
        figures: Whether to save figures there.
        settings: The options of ``pgfsl run METHOD``, with underscores. ``data`` may also be
            anything that :func:`pgfsl.data.load_dataset` takes, PyG data included. ``backbone``
            may be any ``nn.Module``, which is copied and left as it is.

    Returns:
        What ``--json`` prints: ``accuracy`` and ``ci95`` in percent, the ``baseline`` and other
        ``references``, the ``run`` folder, and the circumstances.

    Example:
        >>> result = run(method, data="photos", shot=5)  # doctest: +SKIP
        >>> result["accuracy"] - result["baseline"]["accuracy"]  # doctest: +SKIP
    """
    return Job(method, settings).run(out, overwrite=overwrite, figures=figures)


class Job:
    """A run whose settings, data and models have been checked, before any long work.

    Args:
        name: The method's.
        settings: As for :func:`run`.
    """

    @seeded(0)  # so that the caller's generators are left alone
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        given = self.given = Given.of(settings)
        config = self.config = given.config(name)
        splits = self.splits = Splits(
            config, with_training_data(config, load_data(config, given.data))
        )
        self.processes, needs = Processes(given.runtime.device), config.options.needs()
        self.graphs = holds_graphs(splits.reported.images)
        self._check_backbone()
        extractor = runs.open_extractor(
            config, self.processes.device, given.module, graphs=self.graphs
        )
        source = self.source = Source(extractor, self.processes)
        sets = [data for data in splits.dataset.splits.values() if len(data)]
        require_names(splits, [splits.reported] if config.protocol.split == "all" else sets)
        self.seen = extractor.seen(splits.reported)
        testable = splits.testable(self.seen, config.encoder.backbone)

        method = source.create(name, config.options, needs, testable, config.train_seed)
        self.own = Entry(name, name, method, needs)
        self.learns = config.recipe.finetune or method.learns
        if self.learns or method.prepares:
            splits.check_training(by_episodes=self.learns)
        self.test = splits.test(testable)
        others = references(self.own, source, splits, self.test, lambda _: splits.can_train)
        self.entries = [self.own, *others]
        self.prepares = any(entry.method.prepares for entry in self.entries)
        self.train = splits.train if self.learns or self.prepares else None
        self.val = splits.val(self.seen, config.encoder.backbone) if self.learns else None

        wanted = [(part.data, part.used) for part in (self.test, self.val) if part]
        if self.train is not None:
            self.train_used = self._frozen_images(self.train)
            wanted.append((self.train, self.train_used))
        extractor.check_disk(wanted)
        for entry in self.entries:
            entry.hold_to_contract(source, self.test)

    @property
    def runs_users_code(self) -> bool:
        """Whether a plug-in or a module takes part, which may read anything."""
        return self.given.module is not None or not all(is_builtin(e.name) for e in self.entries)

    def description(self) -> Config:
        """Returns what ``config.json`` says. A run resumes only if this is the same."""
        parts = [self.test.data, self.train, self.val.data if self.val else None]
        sets = [data for data in parts if data is not None]
        images = b"".join(data.digests.tobytes() + data.labels.tobytes() for data in sets)
        plugins = [entry.method for entry in self.entries if not is_builtin(entry.name)]
        return {
            "method": self.config.method,
            "settings": self.config.settings,
            "from_python": self.given.data is not None,
            "graphs": self.graphs,
            "module": self.given.module is not None,
            "images": xxh3_64_hexdigest(images),
            "classes": xxh3_64_hexdigest(ascii([(d.classes, d.names) for d in sets]).encode()),
            "weights": self._weights_keys(),
            "word_vectors": runs.word_vectors_key(self.own.needs.text),
            "method_weights": runs.given_weights_key(self.own.method),
            "code": source_key([*plugins, self.given.module]),
        }

    def run(
        self, out: str | Path | None, *, overwrite: bool, figures: bool, resume: bool = True
    ) -> dict[str, Any]:
        """Does the run. See :func:`run`; without ``resume``, no checkpoint is trusted."""
        config, protocol, description = self.config, self.config.protocol, self.description()
        shape = "replay" if protocol.replay else f"{protocol.way}w{protocol.shot}s"
        with (
            seeded(config.train_seed),
            runs.RUN.claim(
                out,
                description,
                self.processes,
                default=Path("runs", f"{config.method}-{self.splits.dataset.name}-{shape}"),
                overwrite=overwrite,
                resumable=lambda stored: self._upgraded(stored, description) if resume else None,
            ) as claim,
        ):
            history = [] if self.train is None else self._fit(self.train, claim)
            self.processes.on_main(lambda: self._save_models(claim.work))
            scores = score(self.entries, self.test, self.splits, self.source, self.given.runtime)
            result = scores.result | {"run": str(claim.folder), "history": history}
            result["best_epoch"] = best_epoch(history) if history else None
            self.processes.on_main(lambda: self._save_results(claim.work, scores, result, figures))
        return result

    def _check_backbone(self) -> None:
        given = self.given
        if self.splits.reported.features is not None:
            if self.config.recipe.finetune:
                raise InputError("--finetune needs pictures, but the data is features.")
            if given.module is not None:
                raise InputError("A backbone encodes pictures or graphs, but the data is features.")
        if self.graphs and "backbone" in given.settings:
            raise InputError("The data is graphs, so the backbone must be a module, or left out.")

    def _weights_keys(self) -> dict[str, str] | None:
        return self.source.extractor.weights_keys() if self.test.data.features is None else None

    def _upgraded(self, stored: Config, description: Config) -> Config:
        """A version 1 config as this job would describe it, as far as the two agree."""
        if stored["version"] > 1 or stored["method"] != self.config.method:
            return stored
        extractor = self.source.extractor
        upgraded = description | stored | {"settings": runs.upgraded_settings(stored)}
        pictures = isinstance(extractor, Extractor) and description["weights"] is not None
        if pictures and stored["weights"] in extractor.version_1_key():  # type: ignore[union-attr]
            upgraded["weights"] = description["weights"]
        return upgraded

    def _frozen_images(self, data: ImageSet) -> np.ndarray:
        """The training images that a frozen encoder has to encode."""
        recipe, used = self.config.recipe, np.zeros(len(data), bool)
        used[whole_classes(data).images] = self.own.method.prepares
        frozen = not recipe.finetune or self.own.needs.backbones
        for epoch in range(1, recipe.epochs + 1) if self.learns else ():
            used[self.splits.epoch(epoch).images] |= bool(frozen)
            if used.all() or not frozen:
                break
        return np.flatnonzero(used)

    def _fit(self, data: ImageSet, claim: Claim) -> History:
        self.seen |= Seen.of(data)
        self.source.texts(self.own.needs, data, *([self.val.data] if self.val else []))
        if self.own.method.prepares:
            self.own.prepare(self.source, data)
        history = self._train(data, claim) if self.learns else []
        for entry in self.entries[1:]:  # last, since they are tested on the tuned backbone
            if entry.method.prepares:
                entry.prepare(self.source, data)
        return history

    def _train(self, data: ImageSet, claim: Claim) -> History:
        config, source, val, needs = self.config, self.source, self.val, self.own.needs
        explicit, tuner = self.given.runtime.explicit_edges, self._tuner()

        def frozen(data: ImageSet, only: np.ndarray, label: str) -> Features:
            if tuner and not needs.backbones:
                return Features(text=source.texts(needs, data)[0])
            return source.features(needs, data, only, label)

        features = frozen(data, self.train_used, "training images")
        val_features = frozen(val.data, val.used, "validation images") if val else Features()

        def accuracy() -> float | None:
            if val is None:
                return None
            now = (
                tuner.snapshot(val.data, val.used, val_features)
                if tuner
                else nullcontext(val_features)
            )
            with now as tokens:
                methods = [self.own.method]
                labels = predict(
                    methods, tokens, val.episodes, self.processes, explicit_edges=explicit
                )
            return float(accuracies(labels, val.episodes).mean())

        history = Episodic(
            self.own.method,
            tuner.live(data, features) if tuner else features,
            self.splits.epoch,
            accuracy,
            config.recipe,
            self.processes,
            backbone=tuner.backbone if tuner else None,
            explicit_edges=explicit,
        ).fit(claim.work, config.train_seed)
        if isinstance(tuner, Finetuner):
            tuner.backbone.name = str((claim.folder / runs.BACKBONE).resolve())
        if tuner:
            self.processes.on_main(lambda: tuner.save(claim.work / runs.BACKBONE, self.seen))
            source.extractor = tuner.extractor()
        return history

    def _tuner(self) -> Finetuner | GraphFinetuner | None:
        extractor, recipe = self.source.extractor, self.config.recipe
        if not recipe.finetune:
            return None
        if isinstance(extractor, GraphExtractor):
            return GraphFinetuner(extractor)
        return Finetuner(extractor, recipe, self.config.train_seed, self.given.runtime.workers)

    def _save_models(self, folder: Path) -> None:
        if prepared := {e.label: e.method for e in self.entries[1:] if e.method.prepares}:
            runs.save_references(folder, prepared)
        selected = Seen.of(self.val.data) if self.val else Seen()
        module, keys, frozen = self.given.module, self._weights_keys(), None
        if module is not None and keys and not (self.graphs or self.config.recipe.finetune):
            frozen = module, self.config.encoder.image_size
        runs.save_model(folder, self.own.method, self.seen, selected, keys, frozen)

    def _save_results(
        self, folder: Path, scores: Scores, result: dict[str, Any], figures: bool
    ) -> None:
        save_episodes(folder / runs.EPISODES, self.test.episodes, self.test.data)
        scores.save_episode_results(folder / runs.RESULTS)
        runs.save_metrics(folder, result)
        if figures:
            save_figures(folder, self.test, scores, result, self.source)
