"""From a backbone's name to its encoder, by way of a kept int8 model if there is one."""

from typing import Any

import torch

from pgfsl.encoders.encoder import PIPELINE, Encoder, wants_int8
from pgfsl.encoders.kept import keep, read_kept
from pgfsl.encoders.loading import Source, load_backbone
from pgfsl.encoders.names import is_published
from pgfsl.encoders.quantized import MEASURED, Int8Backbone


def load_encoder(
    source: Source,
    size: int | None,
    precision: str,
    device: torch.device,
    prefer_int8: bool,
    **settings: Any,
) -> Encoder:
    """Equals ``Encoder(load_backbone(source, size, **settings), ...)``.

    The default encoders are converted to int8 once. Later processes then start seconds sooner,
    since they import neither timm nor open_clip.
    """
    key = [PIPELINE, source, size, settings]
    is_default = source in MEASURED.values() and is_published(str(source))  # no file of that name
    is_kept = is_default and wants_int8(precision, device, prefer_int8)
    contents = read_kept("int8", key) if is_kept else None
    backbone = Int8Backbone(contents) if contents else load_backbone(source, size, **settings)
    encoder = Encoder(backbone, precision=precision, device=device, prefer_int8=prefer_int8)
    if is_kept and not contents and isinstance(encoder.backbone, Int8Backbone):
        keep("int8", key, encoder.backbone.contents)
    return encoder
