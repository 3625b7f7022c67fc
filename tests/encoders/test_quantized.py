import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torch.nn.functional import cosine_similarity

from pgfsl.data import as_images, load_dataset
from pgfsl.encoders import Encoder, Extractor, load_backbone
from pgfsl.encoders.backbone import TimmBackbone
from pgfsl.encoders.preprocess import VERSION_1
from pgfsl.encoders.quantized import MEASURED
from pgfsl.errors import InputError
from pgfsl.files import cache_dir
from pgfsl.methods.options import DINOV2_S, Needs
from pgfsl.ops.int8 import quantize
from pgfsl.ops.onednn import is_x86

KINDS = "global", "patches", "layers"


def shaken(**options):
    """A random model whose norms, scales and biases matter, as they do not at its start."""
    backbone = TimmBackbone("test_vit:random", 32, **options)
    for parameter in backbone.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    return backbone


def pictures(count, size=32):
    return list(np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8))


@pytest.mark.parametrize(
    "options", [{}, {"reg_tokens": 2, "no_embed_class": True}, {"pre_norm": True}]
)
def test_int8_gives_the_float_tokens_but_for_rounding(options):
    backbone = shaken(init_values=0.5, **options)
    exact, rounded = (
        Encoder(backbone, precision=p, device="cpu").embed(pictures(3), KINDS)
        for p in ("fp32", "int8")
    )
    for kind in KINDS:
        error = np.linalg.norm((rounded[kind] - exact[kind]).astype(float))
        assert 0 < error < 0.05 * np.linalg.norm(exact[kind].astype(float))


def test_a_feature_depends_neither_on_its_batch_nor_on_what_else_is_read():
    encoder = Encoder(shaken(), precision="int8", device="cpu")
    images = pictures(5)
    images[0] = np.zeros_like(images[0])
    together, alone = encoder.embed(images, KINDS), encoder.embed(images[3:4], ["global"])
    np.testing.assert_allclose(together["global"][3:4], alone["global"], atol=1e-6)
    copied = pickle.loads(pickle.dumps(encoder)).embed(images, KINDS)
    np.testing.assert_equal(copied, together)


@given(st.integers(0, 1000), st.floats(0, 3))
def test_two_neighbouring_products_fit_in_16_bits(seed, offset):
    weight = offset + torch.randn(8, 64, generator=torch.Generator().manual_seed(seed))
    rounded, scale = quantize(weight)
    assert ((rounded.T * scale[:, None] - weight).abs() <= 0.501 * scale[:, None]).all()
    for side in (rounded.long().clamp(min=0), (-rounded.long()).clamp(min=0)):
        assert 255 * (side[::2] + side[1::2]).max() < 2**15


@pytest.mark.parametrize(
    "name", ["conv4:random", "test_vit2:random", "test_vit3:random", "test_vit4:random"]
)
def test_int8_is_refused_for_other_layers(name):
    with pytest.raises(InputError, match="int8 is for plain vision transformers"):
        Encoder(load_backbone(name, 32), precision="int8", device="cpu")


def test_other_weights_other_methods_and_version_1_files_stay_in_floats():
    assert Extractor(Needs(int8=True), "test_vit:random", 32).encoder.precision != "int8"
    assert Extractor(Needs(), DINOV2_S, 28).encoder.precision != "int8"
    old = Extractor(Needs(int8=True), DINOV2_S, 28, preprocess=VERSION_1)
    assert old.encoder.precision != "int8"


@pytest.mark.skipif(not is_x86(), reason="int8 is the default on x86")
@pytest.mark.parametrize("name", MEASURED.values())
def test_the_default_backbones_run_in_int8_and_stay_near_float32(name):
    drawing = Image.new("RGB", (105, 105), "white")  # blank patches are the hardest
    ImageDraw.Draw(drawing).line([(30, 20), (50, 80), (70, 30), (35, 50)], "black", 2)
    images = as_images([drawing, load_dataset("synthetic", max_per_class=1).test.images.load(0)])
    backbone, settings = load_backbone(name, 224), {"device": "cpu", "prefer_int8": True}
    default, exact = (Encoder(backbone, precision=p, **settings) for p in ("auto", "fp32"))
    a, b = (torch.from_numpy(next(e.encode(images)).pooled) for e in (default, exact))
    assert default.precision == "int8"
    assert default.key != exact.key
    assert cosine_similarity(a, b).min() > 0.995


@pytest.mark.skipif(not is_x86(), reason="int8 is the default on x86")
def test_a_converted_backbone_is_kept_and_then_needs_no_library(monkeypatch):
    def extracted():
        extractor = Extractor(Needs(int8=True, grid=True), DINOV2_S, 112, device="cpu")
        return extractor.encoder.key, extractor.weights_keys(), extractor.encode(pictures(1)).sets

    first = extracted()
    assert first[2]["patches"].shape == (1, 36, 384)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "timm", None)
        again = extracted()
    assert again[:2] == first[:2]
    torch.testing.assert_close(again[2], first[2], rtol=0, atol=0)
    (file,) = (cache_dir() / "int8").iterdir()
    file.write_bytes(file.read_bytes()[:1000])
    assert extracted()[:2] == first[:2]
