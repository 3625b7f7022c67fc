"""``pgfsl pretrain`` as a whole."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import WORDS, flags, in_two_processes, pgfsl, pgfsl_json, refusal, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pgfsl.data import load_dataset
from pgfsl.encoders import Seen, load_backbone
from pgfsl.errors import InputError
from pgfsl.experiments import run
from pgfsl.training import loop
from pgfsl.training.pretrain import objective, pretrain

SMALL = {"width": 32, "depth": 2, "head_width": 16, "head_outputs": 16, "precision": "fp32"}
SMALL |= {"epochs": 3, "warmup_epochs": 1, "batch_size": 7, "local_views": 2, "drop_path": 0.3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed, (split, names) in enumerate(
        [("train", WORDS[:4]), ("val", WORDS[4:6]), ("test", WORDS[6:8])]
    ):
        write_classes(folder / split, names, 4, seed=seed, noise=20)
    return folder


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return pretrain(data=data, out=tmp_path_factory.mktemp("unbroken"), **SMALL)


def command(data, **changes):
    return ["pretrain", f"--data={data}", *flags(SMALL | changes)]


def assert_same(result, expected, tolerance):
    weights = load_file(result["backbone"]), load_file(expected["backbone"])
    for part in weights:  # a key's bias has no gradient but rounding, which Adam scales up
        for key in part:
            if key.endswith("qkv.bias") and tolerance:
                part[key].view(3, -1)[1] = 0
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    for row, other in zip(result["history"], expected["history"], strict=True):
        assert row == pytest.approx(other, rel=tolerance, abs=tolerance)


def test_the_folder_goes_into_a_run_and_knows_what_it_saw(data, unbroken):
    assert load_backbone(unbroken["backbone"]).seen == Seen.of(load_dataset(data).train)
    words = ["run", "protonet", "--backbone", unbroken["run"], "--data", data, "--no-figures"]
    words += ["--way", 2, "--queries", 2, "--episodes", 5]
    assert pgfsl_json(*words)["backbones"][0]["image_size"] == 32
    assert "was trained on 4 of the 8" in refusal(*words, "--split", "all")
    logs = EventAccumulator(str(Path(unbroken["run"], "logs"))).Reload()
    for name in ("loss", "patch_loss", "information", "feature_rank"):
        expected = [row[name] for row in unbroken["history"]]
        assert [event.value for event in logs.Scalars(name)] == pytest.approx(expected)


def test_training_moves_every_weight_from_the_seeds_own_start(data, unbroken):
    start, other = (
        load_file(pretrain(data=data, **SMALL | {"epochs": 0, "seed": seed})["backbone"])
        for seed in (0, 1)
    )
    for key, trained in load_file(unbroken["backbone"]).items():
        assert 0 < (trained - start[key]).abs().max() < 0.002
        assert trained.dim() == 1 or not torch.equal(start[key], other[key])


def test_supervised_learns_the_training_classes(data):
    changes = {"epochs": 25, "lr": 0.05, "batch_size": 500}
    changes |= {"colour": 0, "min_crop": 0.9, "drop_path": 0}
    result = pgfsl(*command(data, objective="supervised", precision="bf16", **changes))
    assert "4 classes, 16 images" in result.stdout
    assert float(result.stdout.rpartition("train accuracy ")[2].partition(",")[0]) > 80


def test_an_interrupted_job_resumes_to_the_same_weights(data, unbroken, monkeypatch):
    def interrupt(recipe, step, updates, schedule=objective.schedule):
        if step == 3:  # in the middle of the second epoch
            raise KeyboardInterrupt
        return schedule(recipe, step, updates)

    with monkeypatch.context() as patch:
        patch.setattr(objective, "schedule", interrupt)
        assert pgfsl(*command(data)).exit_code == 1
    (folder,) = Path("runs").iterdir()
    assert "is unfinished" in refusal("run", "protonet", "--backbone", folder)
    assert "differs in lr" in refusal(*command(data, lr=0.5, out=folder))

    steps = []
    monkeypatch.setattr(
        objective, "schedule", lambda *a, f=objective.schedule: steps.append(a[1]) or f(*a)
    )
    assert_same(pgfsl_json(*command(data)), unbroken, 0)
    assert steps == [2, 3, 4, 5]
    assert "holds a finished pretraining" in refusal(*command(data, out=folder))
    assert pgfsl_json(*command(data, out=folder, epochs=0), "--overwrite")["history"] == []


def test_micro_batches_add_up_to_the_batch(data, unbroken):
    assert_same(pretrain(data=data, micro_batch=3, **SMALL), unbroken, 2e-5)


def test_two_processes_match_one(data, unbroken):
    """They hold 4 and 3 images, in two micro-batches and in one, with a loading worker each."""
    done = in_two_processes(*command(data, micro_batch=3, workers=1, out="two"), "--json")
    assert_same(json.loads(done.stdout), unbroken, 2e-5)


def test_a_non_finite_loss_keeps_the_last_good_epoch(data, monkeypatch):
    monkeypatch.setattr(objective, "schedule", lambda _, step, __: (1e30 if step > 1 else 1e-4, 0))
    message = refusal(*command(data, out="broken"))
    assert "non-finite in epoch 2" in message
    assert "keeps epoch 1" in message
    assert all(t.isfinite().all() for t in load_file("broken/checkpoint.safetensors").values())
    assert not Path("broken/backbone.safetensors").exists()


def test_copies_of_held_out_images_are_not_trained_on(data):
    shutil.copytree(data, "copy")
    shutil.copy(data / "test" / WORDS[6] / "0.png", Path("copy", "train", WORDS[0], "9.png"))
    result = pretrain(data="copy", **SMALL | {"epochs": 0})
    assert result["data"]["images"] == 16
    assert not load_backbone(result["backbone"]).seen.overlap(load_dataset(data).test)


def test_an_unreadable_image_is_named(data):
    shutil.copytree(data, "copy")
    Path("copy", "train", WORDS[0], "0.png").write_bytes(b"not a picture")
    message = refusal(*command("copy", workers=1))
    assert "0.png" in message
    assert "Traceback" not in message


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"arch": "resnet18"}, "must be a timm ViT or Swin"),
        ({"arch": "vit_small_patch16_224.dino"}, "without a weights tag"),
        ({"arch": "swin_tiny_patch4_window7_224"}, "are for ViTs"),
        ({"width": 50}, "multiple of 32"),
        ({"image_size": 12}, "fewer than 2 x 2"),
        ({"image_size": 8, "patch_size": 16}, "fewer than 2 x 2"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_bad_settings_leave_nothing_behind(data, changes, message):
    assert message in refusal(*command(data, **changes))
    assert not Path("runs").exists()


def test_bad_calls(data, monkeypatch):
    assert "has no training images" in refusal(*command(data / "test"))
    with pytest.raises(InputError, match="no setting epoch"):
        pretrain(data=data, epoch=1)
    with pytest.raises(InputError, match="needs pictures"):
        pretrain(data=(np.eye(60, dtype=np.float32), np.arange(60) // 2))
    monkeypatch.setitem(sys.modules, "lightly", None)
    assert "pip install '.[pretrain]'" in refusal(*command(data))


@pytest.mark.parametrize("arch", ["conv4", "resnet12"])
def test_the_standard_convolutional_backbones_train_from_scratch(arch, data, monkeypatch):
    monkeypatch.setattr(loop, "best_epoch", lambda history: history[-1]["epoch"])
    shared = {"data": data, "image_size": 16, "precision": "fp32"}
    result = pretrain(arch=arch, epochs=6, warmup_epochs=0, colour=0, min_crop=0.9, **shared)
    assert result["history"][-1]["loss"] < result["history"][0]["loss"]
    shared |= {"way": 2, "queries": 2, "episodes": 4, "figures": False}
    assert run("protonet", backbone=result["run"], **shared)["backbones"][0]["image_size"] == 16
    recipe = {"finetune": True, "epochs": 1, "train_episodes": 2, "val_episodes": 1}
    tuned = load_backbone(run("protonet", backbone=arch, **shared, **recipe)["run"])
    moved = next(tuned.parameters()) - next(load_backbone(arch, 16).parameters())
    assert moved.abs().max().item() == pytest.approx(1e-3, rel=0.1)  # Adam's first step
    assert "iBOT masks" in refusal(
        "pretrain", "--arch", arch, "--objective", "ibot", "--data", data
    )
