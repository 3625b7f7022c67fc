"""The parts of iBOT, against its equations and lightly's losses."""

import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import DINOLoss, IBOTPatchLoss
from lightly.transforms.utils import IMAGENET_NORMALIZE
from torchvision.transforms.v2 import Normalize

from pgfsl.data import image_set
from pgfsl.encoders import load_backbone, save_backbone
from pgfsl.training.pretrain.config import Architecture, Loading, PretrainConfig
from pgfsl.training.pretrain.ibot import IBOT
from pgfsl.training.pretrain.objective import Pretraining, schedule
from pgfsl.training.pretrain.tasks import effective_rank, moments
from pgfsl.training.pretrain.trunk import Trunk
from pgfsl.training.pretrain.views import Views, block_mask
from pgfsl.training.processes import Processes

SWIN = "swin_tiny_patch4_window7_224"
VIT = {"width": 32, "depth": 2}


def parts(images=4, **settings):
    settings = {"head_width": 16, "head_outputs": 12, "local_views": 2} | settings
    config = PretrainConfig.resolve(settings, "noise")
    pictures = np.random.default_rng(0).integers(256, size=(images, 40, 40, 3), dtype=np.uint8)
    trunk = Trunk(config.model, config.recipe.drop_path)
    views = Views(image_set(pictures, np.arange(images) % 2), trunk, config)
    return IBOT(trunk, config.ibot), views, config


@pytest.mark.parametrize(
    "epoch, class_temp, patch_temp", [(6, 0.05, 0.044), (30, 0.098, 0.092), (99, 0.098, 0.098)]
)
def test_losses_and_centres(epoch, class_temp, patch_temp):
    ibot, views, _ = parts(**VIT, teacher_temp=0.098, unmasked_epochs=3)
    for tensor in (*ibot.teacher.parameters(), ibot.class_centre, ibot.patch_centre):
        tensor += 0.05 * torch.randn_like(tensor)
    batch = views.on_device(views[epoch, range(4)], "cpu")
    pixels, masks = torch.cat(batch.pixels[:2]), batch.masks.flatten(0, 1)
    masked = masks.flatten(1)
    assert 0 < masked.any(1).sum() < 8

    t_class, t_patch = map(ibot.teacher.head, ibot.teacher.trunk(pixels))
    s_class, s_patch = map(ibot.student.head, ibot.student.trunk(pixels, mask=masks))
    local = [ibot.student.head(ibot.student.trunk(view)[0]) for view in batch.pixels[2:]]
    of_class, of_patch = DINOLoss(12), IBOTPatchLoss(12)
    of_class.center += ibot.class_centre
    of_patch.center.center += ibot.patch_centre
    patch_centre = 0.9 * ibot.patch_centre + 0.1 * t_patch.mean((0, 1))  # over all patches
    expected = (
        of_class(t_class.chunk(2), [*s_class.chunk(2), *local], class_temp),
        of_patch(t_patch[masked], s_patch[masked], masks, patch_temp),
    )

    means = ibot(batch, epoch)
    torch.testing.assert_close((means["class_loss"], means["patch_loss"]), expected)
    torch.testing.assert_close(means["loss"], sum(expected))
    student, teacher = (net.trunk.backbone.model.pos_embed for net in (ibot.student, ibot.teacher))
    momentum = (ibot.options.momentum + 1) / 2  # halfway
    moved = momentum * teacher + (1 - momentum) * student
    ibot.after_update(means, 5, 10)
    torch.testing.assert_close(teacher, moved)
    torch.testing.assert_close(ibot.class_centre, of_class.center.flatten())
    torch.testing.assert_close(ibot.patch_centre, patch_centre)


def test_no_masks_give_no_patch_loss_and_the_last_layer_waits_an_epoch():
    ibot, views, _ = parts(**VIT, unmasked_epochs=1)
    for epoch in (1, 2):
        means = ibot(views.on_device(views[epoch, range(4)], "cpu"), epoch)
        means["loss"].backward()
        assert all(value.isfinite().all() for value in means.values())
        assert (means["patch_loss"] == 0) == (epoch == 1)
        assert (ibot.student.head.last_layer.weight_v.grad is None) == (epoch == 1)


def assert_masks_hide_their_own_pixels(trunk, cell):
    size = trunk.backbone.preprocess.size
    pixels, mask = torch.randn(1, 3, size, size), torch.zeros(1, trunk.grid, trunk.grid).bool()
    mask[0, 0, 1] = True
    inside, outside = pixels.clone(), pixels.clone()
    inside[..., :cell, cell : 2 * cell] += 5
    outside[..., cell, cell] += 5
    with torch.no_grad():
        _, tokens = trunk(torch.cat([pixels, inside, outside]), mask=mask.expand(3, -1, -1))
    torch.testing.assert_close(tokens[0], tokens[1])
    assert not torch.allclose(tokens[0], tokens[2], atol=1e-3)


def test_a_vit_trained_at_84_px_is_saved_as_the_same_function(tmp_path):
    trunk = Trunk(Architecture("test_vit", 84), 0)
    assert_masks_hide_their_own_pixels(trunk, 16)
    save_backbone(trunk.backbone, tmp_path / "backbone.safetensors")
    pixels = torch.randn(2, 3, 84, 84)
    torch.testing.assert_close(load_backbone(str(tmp_path))(pixels), trunk(pixels))


def test_swin_t_takes_masked_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("pgfsl.training.loop.save_checkpoint", lambda *_: None)  # 450 MB
    settings = {"epochs": 1, "batch_size": 2, "drop_path": 0.1, "precision": "fp32"}
    ibot, views, config = parts(arch=SWIN, image_size=96, local_views=1, **settings)
    trunk = ibot.student.trunk
    first = ibot.backbone().model.patch_embed.proj.weight
    before = first.clone()
    (row,) = Pretraining(ibot, views, config.recipe, Loading(), Processes("cpu")).fit(tmp_path)
    assert 0 < row["patch_loss"] < math.inf
    assert trunk.mask_token.all()  # it started at zero
    assert not torch.equal(first, before)
    assert_masks_hide_their_own_pixels(trunk, 32)


def test_drop_path_skips_a_branch_or_scales_it():
    trunk = Trunk(Architecture(**VIT), 0.5)
    assert trunk.drop_rates == [0, 0, 0.5, 0.5]
    pixels = torch.randn(2, 3, 32, 32)
    pooled, _ = trunk(pixels, torch.tensor([[0, 0, 0.4, 0.4], [0, 0, 0.6, 0.6]]))
    last = trunk.backbone.model.blocks[1]
    for row, factor in [(1, 2), (0, 0)]:
        with torch.no_grad():
            for parameter in (*last.attn.proj.parameters(), *last.mlp.fc2.parameters()):
                parameter *= factor
        torch.testing.assert_close(pooled[row], trunk(pixels)[0][row])


@given(st.integers(2, 14), st.floats(0.1, 0.5), st.integers(0, 1000))
def test_masks_on_any_grid_stay_within_their_ratio(grid, ratio, seed):
    random.seed(seed)
    mask = block_mask(grid, ratio)
    assert mask.shape == (grid, grid)
    assert mask.sum() <= max(1, ratio * grid**2 + 0.5)


def test_the_papers_views_and_masks():
    _, views, _ = parts(preset="paper", **VIT, local_views=10)
    assert [view.size(-1) for view in views[1, [0]].pixels] == [224] * 2 + [96] * 10
    views.transforms = []
    shares = torch.cat([views._draw(e, 0)[1].float().mean((1, 2)) for e in range(1, 150)])
    assert (shares == 0).float().mean() == pytest.approx(0.5, abs=0.08)
    assert shares[shares > 0].mean() == pytest.approx(0.3, abs=0.05)


def test_views_depend_on_the_image_and_epoch_alone():
    _, views, _ = parts(**VIT, drop_path=0.1)
    spawned = pickle.loads(pickle.dumps(views.__getitem__))  # as a worker gets it
    pair, alone, later = views[1, [3, 1]], spawned((1, [1])), views[2, [1]]
    for view in range(4):
        assert torch.equal(pair.pixels[view][1:], alone.pixels[view])
        assert not torch.equal(later.pixels[view], alone.pixels[view])
    assert torch.equal(pair.masks[:, 1:], alone.masks)
    assert torch.equal(pair.noise[:, 1:], alone.noise)


def test_views_are_bytes_until_they_are_normalised_on_the_device():
    _, views, _ = parts(**VIT)
    batch = views[1, [0, 1]]
    for raw, view in zip(batch.pixels, views.on_device(batch, "cpu").pixels, strict=True):
        assert raw.dtype == torch.uint8
        torch.testing.assert_close(view, Normalize(**IMAGENET_NORMALIZE)(raw / 255))


@pytest.mark.parametrize(
    "dataset, arch, epochs, size, unmasked",
    [
        ("mini-imagenet", None, 1600, 224, 0),
        ("tiered-imagenet", None, 800, 224, 0),
        ("cifar-fs", None, 1600, 84, 0),
        ("fc100", SWIN, 800, 224, 50),
    ],
)
def test_the_preset(dataset, arch, epochs, size, unmasked):
    config = PretrainConfig.resolve({"preset": "paper", "arch": arch}, dataset)
    assert config.model == Architecture(arch or "vit_small_patch16_224", size)
    assert (config.recipe.epochs, config.ibot.unmasked_epochs) == (epochs, unmasked)


def test_the_papers_schedule():
    recipe = PretrainConfig.resolve({"preset": "paper", "epochs": 110}, "cub").recipe
    lr, decay = zip(*(schedule(recipe, step, 10) for step in range(1100)), strict=True)
    assert (lr[49], lr[100], lr[600]) == pytest.approx((5e-4, 1e-3, (1e-3 + 1e-6) / 2))
    assert lr[-1] == pytest.approx(1e-6, rel=0.01)
    assert (decay[0], decay[550], decay[-1]) == pytest.approx((0.04, 0.22, 0.4), rel=1e-4)


def test_collapse_measures():
    for directions in (0, 1, 5):
        spread = torch.eye(8) * (torch.arange(8) < directions)
        assert effective_rank(**moments(3 + torch.cat([spread, -spread]))) == pytest.approx(
            directions
        )
    ibot, views, _ = parts(**VIT)
    batch = views.on_device(views[1, range(4)], "cpu")
    with torch.no_grad():
        assert ibot.metrics(ibot(batch, 1))["information"] > 0.01
        ibot.backbone().model.norm.weight.zero_()
        ibot.backbone().model.norm.bias.fill_(1)
        figures = ibot.metrics(ibot(batch, 1))
    assert (figures["information"], figures["feature_rank"]) == pytest.approx((0, 0), abs=1e-5)


def test_importing_lightly_starts_nothing():
    """Older releases ask a server for the latest version, from a thread."""
    script = "import sys, threading, lightly; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert threads == "1"
    assert not {"urllib3", "requests", "http.client"} & set(modules)
