"""A frozen vision transformer in int8. Once converted, it needs neither timm nor open_clip."""

from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pgfsl.encoders import keys
from pgfsl.encoders.backbone import Backbone
from pgfsl.encoders.feature_maps import quarters
from pgfsl.encoders.kept import Contents
from pgfsl.encoders.preprocess import Preprocess
from pgfsl.encoders.vit_weights import vit_weights
from pgfsl.methods.options import GLOBAL, LAYERS, PATCHES
from pgfsl.ops.int8 import Int8Transformer, convert

# The weights on which int8 has been measured, by `keys.weights_key`. See docs/speed.md.
MEASURED = {
    "f34fc5720ab111441af1bb2d028e5d1b": "vit_small_patch14_dinov2.lvd142m",
    "2d887d54b3df3c81a806c2929cd18315": "ViT-B-32-quickgelu:openai",
}


class Int8Backbone(Backbone):
    """Stands in for the backbone that it was made `of`.

    Attributes:
        contents: All that it consists of, as a file holds it.
        weights_key: That of the float32 weights.
        key: The key of its features in the cache.
    """

    def __init__(self, contents: Contents) -> None:
        stages, about = self.contents = contents
        preprocess = Preprocess(**about["preprocess"])
        super().__init__(about["name"], about["architecture"], None, preprocess, {})
        self.text_tower, self.weights_key, self.key = (about[k] for k in _KEPT)
        self._shapes = {kind: tuple(shape) for kind, shape in about["shapes"].items()}
        self._transformer = Int8Transformer([stages[str(i)].numpy() for i in range(len(stages))])

    @classmethod
    def of(cls, backbone: Backbone, key: str) -> Self | None:
        """Converts a backbone whose features have this key. None unless it is a plain ViT."""
        if keys.custom_code(backbone) or not (weights := vit_weights(backbone)):
            return None
        stages = {str(i): torch.from_numpy(x) for i, x in enumerate(convert(weights))}
        about: dict[str, Any] = {"name": backbone.name, "architecture": backbone.architecture}
        about |= {"preprocess": asdict(backbone.preprocess), "shapes": backbone.shapes()}
        about |= zip(_KEPT, (backbone.text_tower, keys.weights_key(backbone), key), strict=True)
        converted = cls((stages, about))
        converted.seen = backbone.seen
        return converted

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._shapes)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.tokens(pixels)
        return tokens[GLOBAL], tokens[PATCHES]

    def tokens(
        self, pixels: Tensor, *, layers: bool = False, patches: bool = True
    ) -> dict[str, Tensor]:
        count, transformer = self._shapes[PATCHES][0], self._transformer
        ends, means = quarters(transformer.depth) if layers else [], {}
        for i, x in enumerate(transformer.blocks(pixels.numpy(), layers or patches)):
            if i in ends:
                means[i] = np.stack([one[0, -count:].mean(0) for one in x])
        out = np.concatenate([transformer.finish(one) for one in x])
        tokens = {GLOBAL: out[:, 0]} | ({PATCHES: out[:, -count:]} if patches else {})
        tokens |= {LAYERS: np.stack([means[i] for i in ends], 1)} if layers else {}
        return {kind: torch.from_numpy(array) for kind, array in tokens.items()}


_KEPT = "text_tower", "weights_key", "key"
