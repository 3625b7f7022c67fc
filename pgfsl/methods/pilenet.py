"""The pile network on any one backbone. docs/pilenet.md describes it."""

from dataclasses import dataclass, replace
from typing import Self

from pgfsl.methods import register_method
from pgfsl.methods.fusion import Fusion, FusionOptions
from pgfsl.methods.options import BALANCED_HELP, NETWORK_HELP, MethodOptions, Needs
from pgfsl.options import option


@dataclass(frozen=True)
class PileNetOptions(MethodOptions):
    """A learned graph network over the queries and unlabelled images. Needs no training."""

    network: str | None = option(None, NETWORK_HELP)
    transductive: bool = option(
        True, "Let the queries pass messages; if not, only unlabelled ones."
    )
    balanced: bool = option(False, BALANCED_HELP)

    def needs(self) -> Needs:
        return Needs(layers=True)

    def portable(self) -> Self:
        return replace(self, network=None)


@register_method("pilenet", PileNetOptions)
class PileNet(Fusion):
    """Fusion with one encoder and no names: ridge regression, which the network then corrects."""

    def __init__(self, options: PileNetOptions, channels: int, text_channels: int) -> None:
        plain = FusionOptions("none", names=False, weighing="fixed", **vars(options))
        super().__init__(plain, channels, text_channels)
        self.options = options
