"""A classifier before it has examples: a method, its weights and its feature extractor."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from pgfsl.classifier.options import Parameters
from pgfsl.encoders import Extractor, portable_backbone
from pgfsl.encoders.concepts import concept_filter
from pgfsl.encoders.names import is_published
from pgfsl.errors import InputError
from pgfsl.methods.options import GLOBAL, Needs
from pgfsl.methods.registry import DEFAULT_METHOD, create_method, method_options

if TYPE_CHECKING:
    from pgfsl.methods import Method

Sets = dict[str, Tensor]  # feature sets by name, each with one row per image
ANY_WIDTH = 64  # of a method that is only asked what it can do


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Depends on no file: ``backbones`` are published names, or the bytes of backbone files."""

    method: str
    options: dict[str, Any]
    backbones: dict[str, tuple[str | bytes, int | None]]  # and their image sizes, by feature set
    widths: dict[str, int] = field(default_factory=dict)  # of a trained run's method
    weights: Sets = field(default_factory=dict)
    concepts: Tensor | None = None
    preprocess: str | None = None
    sets: list[str] | None = None  # if not all that the method asks for
    crop: bool | None = None  # if not as the method asks
    text_key: str | None = None  # a hash of the file that embeds names, if a file does
    # The rest is not saved.
    transductive: bool = False
    precision: str = "auto"
    device: str | None = None
    module: torch.nn.Module | None = None  # the user's backbone, whose code no file can hold

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        """Checks the parameters of :class:`FewShotClassifier`, and resolves their defaults."""
        backbone, options = params.get("backbone"), dict(params.get("options") or {})
        module = backbone if isinstance(backbone, torch.nn.Module) else None
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in params.items()}
        p = Parameters.pick(flags if module is None else flags | {"backbone": None})
        if p.run is not None:
            from pgfsl.training import load_run  # imports PyG

            if options:
                raise InputError("A run has its own method; leave out options.")
            run = load_run(p.run, backbone=module)
            run.extractor(device="cpu")  # refuses a backbone that has been replaced
            name, method, given = run.config.method, run.method, asdict(run.config.encoder)
            given |= {} if module is None or run.config.recipe.finetune else {"backbone": module}
        else:
            given = p.changed() | ({} if module is None else {"backbone": module})
            options |= {key: given[key] for key in ("clip", "names") if key in given}
            name = p.method
            for source in (name, DEFAULT_METHOD):
                given = method_options(source).defaults(given | options) | given
            own = method_options(name).defaults(given | options)
            own = {key: x for key, x in own.items() if hasattr(method_options(name), key)}
            method = create_method(name, channels=ANY_WIDTH, **own | options)
            if method.learns or method.prepares:
                raise InputError(
                    f"{name} must be trained on other classes first: `pgfsl run {name}` does "
                    "that, and --run (run=) then takes its folder."
                )
        can = method.transductive or hasattr(method.options, "transductive")
        _check_transductive(name, can or not p.transductive)
        needs, main, size = method.options.needs(), given["backbone"], given.get("image_size")
        if not (isinstance(main, str) and is_published(main)):
            main = portable_backbone(main, size, preprocess=given.get("preprocess"))
        others = {key: (portable_backbone(*one), one[1]) for key, one in needs.backbones.items()}
        widths = {"channels": method.channels, "text_channels": method.text_channels}
        return cls(
            name,
            asdict(method.options.portable()),
            {GLOBAL: (main, size), **others},
            widths if p.run else {},
            method.state_dict(),
            concept_filter(needs.backbones[needs.concepts][0]) if needs.concepts else None,
            given.get("preprocess"),
            text_key=_text_key(needs),
            module=module,
            transductive=p.transductive,
            precision=p.precision,
            device=p.device,
        )

    @cached_property
    def needs(self) -> Needs:
        needs = method_options(self.method)(**self.options).needs()
        return needs if self.crop is None else replace(needs, crop=self.crop)

    @cached_property
    def extractor(self) -> Extractor:
        others = {name: backbone for name, backbone in self.backbones.items() if name != GLOBAL}
        keys = "precision", "device", "preprocess", "module", "concepts", "sets"
        settings: Any = {key: getattr(self, key) for key in keys} | {"backbones": others}
        return Extractor(self.needs, *self.backbones[GLOBAL], keep_loaded=True, **settings)

    def embed_names(self, names: list[str]) -> Tensor:
        if self.text_key and _text_key(self.needs) != self.text_key:
            raise InputError(
                f"New names need {self.needs.text} as it was when this classifier was fitted, "
                "and that file has changed or gone."
            )
        return torch.from_numpy(self.extractor.text(names))

    @property
    def wants_transductive(self) -> bool:
        return self.transductive or self.options.get("transductive", False)

    def create(self, features: Sets, text: Tensor | None, transductive: bool) -> "Method":
        """The method for such features, with its ``transductive`` option set if it has one."""
        widths = {"channels": features[GLOBAL].size(-1) if features else ANY_WIDTH}
        widths |= {} if text is None else {"text_channels": text.size(-1)}
        switch = {"transductive": transductive} if "transductive" in self.options else {}
        method = create_method(self.method, **widths | self.widths, **self.options | switch)
        _check_transductive(self.method, method.transductive or not transductive)
        shapes = {key: x.shape for key, x in method.state_dict().items()}  # they may go by widths
        weights = {k: x for k, x in self.weights.items() if self.widths or x.shape == shapes.get(k)}
        method.load_state_dict(weights, strict=bool(self.widths and not switch))
        return method.eval()

    def solve(
        self, method: "Method", support: Sets, y: Tensor, text: Tensor | None, **more: Any
    ) -> Any:
        """The method's head. Only patch matching is heavy enough to leave the CPU."""
        device = self.extractor.device if self.needs.patches else "cpu"
        support = {name: x.to(device) for name, x in support.items()}
        text = None if text is None else text.to(device)
        return method.to(device).fit_features(support, y.to(device), text, **more)

    def apply(self, head: Any, sets: Mapping[str, Any]) -> Tensor:
        device = self.extractor.device if self.needs.patches else "cpu"
        sets = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in sets.items()}
        return head(sets).float().cpu()


def _text_key(needs: Needs) -> str | None:
    from pgfsl.training.runs import word_vectors_key  # imports PyG

    return word_vectors_key(needs.text)


def _check_transductive(name: str, possible: bool) -> None:
    if not possible:
        raise InputError(f"{name} answers each image alone; leave out transductive.")
