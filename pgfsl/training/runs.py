"""What a run folder holds, and how its model is read back."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.nn import Module
from xxhash import xxh3_64

from pgfsl.data import ImageSet
from pgfsl.data.graphs import holds_graphs
from pgfsl.encoders import Extractor, Seen, load_backbone
from pgfsl.encoders.checkpoints import check_trial, trial_output
from pgfsl.encoders.preprocess import VERSION_1
from pgfsl.errors import InputError
from pgfsl.files import read_json, write_json
from pgfsl.methods import Method, create_method, method_options
from pgfsl.tensor_files import read_tensors, write_tensors
from pgfsl.training.checkpoint import CHECKPOINT, Weights
from pgfsl.training.config import RunConfig
from pgfsl.training.folder import CONFIG, LOGS, METRICS, Config, FolderFormat
from pgfsl.training.graph_encoders import GraphExtractor
from pgfsl.training.seeds import seeded

MODEL, BACKBONE = "model.safetensors", "backbone.safetensors"
REFERENCES, EPISODES, RESULTS = "references.safetensors", "episodes.json", "results.csv"
FIGURES = (
    *("learning_curves", "confusion", "episode", "adjacency"),
    *("similarity_matrix", "patch_similarity", "patch_weights", "tsne"),
)
AnyExtractor = Extractor | GraphExtractor


def _files(config: Config) -> list[str]:
    files = [CHECKPOINT, LOGS, MODEL, REFERENCES, EPISODES, RESULTS, "figures/classes.csv"]
    files += [f"figures/{name}.png" for name in FIGURES]
    return [*files, BACKBONE] if config["settings"]["finetune"] else files


RUN = FolderFormat("run", 2, _files)


@dataclass(frozen=True)
class SavedRun:
    """A finished run, as :func:`load_run` reads it.

    Attributes:
        folder: Where it is.
        config: Its settings. After fine-tuning, the backbone is the folder's own file.
        method: The trained method, in eval mode on the CPU.
        seen: The classes and images that it was trained on.
        selected: The classes that its best epoch was chosen on.
        stored: The contents of ``config.json``, with the ``weights`` that it was tested with.
        module: The backbone, if that was given as a module.
    """

    folder: Path
    config: RunConfig
    method: Method
    seen: Seen
    selected: Seen
    stored: Config
    module: Module | None = None

    def extractor(
        self, *, precision: str | None = None, device: Any = None, data: ImageSet | None = None
    ) -> Any:
        """Loads the run's backbones, and refuses any that are no longer the ones it had.

        Args:
            precision: If not the run's.
            device: By default the GPU if there is one.
            data: What will be encoded, if not pictures.

        Returns:
            An :class:`~pgfsl.encoders.Extractor`, or its counterpart for a run on graphs.
        """
        config, stored, folder = self.config, self.stored, self.folder
        encoder, tuned = config.encoder, config.recipe.finetune
        graphs = bool(stored.get("graphs"))
        if graphs != (data is not None and holds_graphs(data.images)):
            raise InputError(f"{folder} was {'' if graphs else 'not '}run on graphs.")
        if stored.get("module") and self.module is None:
            raise InputError(
                f"The backbone of {folder} was a Python module; give it again as backbone=."
            )
        if word_vectors_key(config.options.needs().text) != stored["word_vectors"]:
            raise InputError(f"{config.options.needs().text} has changed since {folder} was run.")
        chosen = {"precision": precision or encoder.precision}
        config = replace(config, encoder=encoder.pick(vars(encoder) | chosen))
        file = folder / BACKBONE if tuned else None
        extractor = open_extractor(config, device, self.module, graphs=graphs, tuned=file)
        if stored["weights"] is None or (data is not None and data.features is not None):
            return extractor
        if data is not None:
            extractor.channels(data)  # a first pass gives lazy layers their weights
        if isinstance(extractor, GraphExtractor) or stored["version"] > 1:
            same = extractor.weights_keys() == stored["weights"]
        elif tuned:  # version 1 has no key of the tuned weights, but they share its record
            same = extractor.encoder.backbone.seen == self.seen
        else:
            same = stored["weights"] in extractor.version_1_key()
        if not same:
            names = [encoder.backbone, *(name for name, _ in extractor.needs.backbones.values())]
            raise InputError(
                f"{folder} was run with other weights than {' or '.join(names)} has now. "
                "Restore them, or run it again."
            )
        if stored["trial"] and self.module is not None:
            backbone = load_backbone(self.module, stored["settings"]["image_size"])
            check_trial(backbone, stored["trial"], f"the backbone of {folder}")
        return extractor

    def reference_weights(self) -> dict[str, Weights]:
        """Returns what its references learned from the training classes, by label."""
        if not (self.folder / REFERENCES).exists():
            return {}
        tensors, header = read_tensors(self.folder / REFERENCES, kind="references", version=1)
        return {
            label: {k.partition("/")[2]: v for k, v in tensors.items() if k.startswith(f"{i}/")}
            for i, label in enumerate(header["labels"])
        }


def load_run(folder: str | Path, backbone: Module | None = None) -> SavedRun:
    """Reads a folder that ``pgfsl run`` wrote. No backbone is loaded yet.

    Args:
        folder: The run folder.
        backbone: The module that the run was given as its backbone, if it was given one. It is
            left as it is; fine-tuned weights go into a copy.

    Returns:
        The run, whose ``method`` gives logits and whose ``extractor()`` gives features.
    """
    folder = Path(folder).expanduser()
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}.")
    stored = RUN.config(folder)
    if not (folder / MODEL).exists():
        raise InputError(f"{folder} is unfinished. The command that started it will resume it.")
    if backbone is not None and not (isinstance(backbone, Module) and stored.get("module")):
        raise InputError("A saved run's backbone cannot be changed.")
    settings = upgraded_settings(stored)
    if stored["version"] == 1:
        settings["preprocess"] = VERSION_1
    if settings["finetune"]:
        settings["backbone"] = str((folder / BACKBONE).resolve())
    config = RunConfig.of(stored["method"], settings)
    weights, header = read_tensors(folder / MODEL, kind="model", version=2)
    widths = {key: header[key] for key in ("channels", "text_channels")}
    with seeded(0):
        method = create_method(config.method, **widths, **vars(config.options.portable())).eval()
    try:
        method.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{folder / MODEL} does not fit its {CONFIG}.") from error
    stored["weights"] = header.get("weights", stored["weights"])
    stored["trial"] = header.get("trial")
    seen, selected = Seen.from_json(header["seen"]), Seen(frozenset(header.get("selected", ())))
    return SavedRun(folder, config, method, seen, selected, stored, backbone)


def upgraded_settings(stored: Config) -> dict[str, Any]:
    """Returns today's settings for a stored config of any version."""
    options, settings = method_options(stored["method"]), stored["settings"]
    if stored["version"] == 1:
        own = {d.name: settings[d.name] for d in options.declared() if d.name in settings}
        settings = settings | options.upgraded(own, 1)
    return RunConfig.of(stored["method"], settings).settings


def open_extractor(
    config: RunConfig,
    device: Any,
    module: Module | None,
    *,
    graphs: bool,
    tuned: Path | None = None,
) -> AnyExtractor:
    """Creates what turns a run's items into features.

    Args:
        config: The run's.
        device: Where the backbones run.
        module: The backbone, if it was given as a module.
        graphs: Whether the items are graphs or nodes.
        tuned: The file of the backbone's fine-tuned weights, if there is one already.
    """
    encoder, needs = config.encoder, config.options.needs()
    seed = config.train_seed if config.recipe.finetune else 0  # frozen runs share their features
    if graphs:
        return GraphExtractor(needs, module, device=device, seed=seed, weights=tuned)
    return Extractor(
        needs,
        encoder.backbone if module is None or tuned else module,
        encoder.image_size,
        precision=encoder.precision,
        device=device,
        seed=seed,
        preprocess=encoder.preprocess,
        module=module if tuned else None,
    )


def given_weights_key(method: Method) -> str | None:
    """Returns a hash of a method's weights if a user's file gave them, and otherwise None."""
    if method.options == method.options.portable():
        return None
    return xxh3_64(
        b"".join(x.cpu().numpy().tobytes() for x in method.state_dict().values())
    ).hexdigest()


def word_vectors_key(extractor: str | None) -> str | None:
    """Returns a hash of the file that embeds class names, if a file does."""
    for path in map(Path, (extractor, extractor.partition(":")[2]) if extractor else ()):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, xxh3_64).hexdigest()
    return None


def save_model(
    folder: Path,
    method: Method,
    seen: Seen,
    selected: Seen,
    weights: dict[str, str] | None,
    frozen: tuple[Module, int | None] | None = None,
) -> None:
    """Writes a method, what it was trained and selected on, and its backbones' keys.

    Of a user's ``frozen`` module, with its image size, a trial output stands for the code.
    """
    header = {
        "channels": method.channels,
        "text_channels": method.text_channels,
        "seen": seen.to_json(),
        "selected": sorted(selected.classes),
        "weights": weights,
        "trial": frozen and trial_output(load_backbone(*frozen)),
    }
    write_tensors(folder / MODEL, method.state_dict(), header, kind="model", version=2)


def save_references(folder: Path, references: Mapping[str, Method]) -> None:
    """Writes what the references, by label, learned from the training classes."""
    states = enumerate(method.state_dict() for method in references.values())
    tensors = {f"{i}/{key}": value for i, state in states for key, value in state.items()}
    header = {"labels": list(references)}
    write_tensors(folder / REFERENCES, tensors, header, kind="references", version=1)


def save_metrics(folder: Path, result: dict[str, Any]) -> None:
    """Finishes a job. Its checkpoint is of no more use."""
    write_json(folder / METRICS, {"format": "metrics", "version": 1} | result)
    (folder / CHECKPOINT).unlink(missing_ok=True)


def load_metrics(folder: Path) -> dict[str, Any]:
    """Returns the result that a finished job stored."""
    return read_json(folder / METRICS, kind="metrics", version=1)
