"""Long runs: resuming, divergence, logs, fine-tuning and several processes."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import TINY, flags, in_two_processes, write_classes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import get_worker_info

from pgfsl.encoders import load_backbone
from pgfsl.encoders.store import list_cache
from pgfsl.errors import InputError
from pgfsl.experiments import evaluate_run, run
from pgfsl.files import cache_dir
from pgfsl.training import load_run, loop
from pgfsl.training.config import RunConfig
from pgfsl.training.episodic import Episodic
from pgfsl.training.finetune import TrainingPictures

BASE = {"backbone": TINY, "image_size": 32, "precision": "fp32", "figures": False}
BASE |= {"way": 3, "shot": 2, "queries": 2, "episodes": 20, "val_episodes": 5, "patience": 0}
BASE |= {"epochs": 3, "train_episodes": 5, "batch_episodes": 3, "lr": 1e-3, "schedule": "cosine"}
FINETUNE = {"text": "none", "finetune": True, "backbone_lr": 1e-3}
CASES = [("prototypeformer", {"hidden_channels": 16, "dropout": 0.2}), ("patsiml", FINETUNE)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"))


@pytest.fixture
def keep_last(monkeypatch):
    """Otherwise the untrained weights might be the ones that are kept and compared."""
    monkeypatch.setattr(loop, "best_epoch", lambda history: history[-1]["epoch"])


def weights(result):
    return [load_file(path) for path in sorted(Path(result["run"]).glob("*.safetensors"))]


@pytest.mark.parametrize(("method", "options"), CASES)
def test_resuming_gives_the_weights_of_an_unbroken_run(method, options, data, keep_last):
    unbroken = run(method, data=data, **BASE | options)

    def interrupt(folder, row):
        if row["epoch"] == 1:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "log_scalars", interrupt)
        run(method, data=data, out="out", **BASE | options)
    with pytest.raises(InputError, match="unfinished run that differs in lr"):
        run(method, data=data, out="out", **BASE | options | {"lr": 0.5})
    resumed = run(method, data=data, out="out", **BASE | options)
    assert resumed["history"] == unbroken["history"]
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    logged = EventAccumulator("out/logs").Reload().Scalars("loss")
    assert [(event.step, event.value) for event in logged] == [
        (row["epoch"], pytest.approx(row["loss"])) for row in unbroken["history"][2:]
    ]


def test_a_non_finite_loss_stops_and_keeps_the_last_checkpoint(data):
    with pytest.raises(InputError, match="non-finite in epoch 1"):
        run("patsiml", data=data, text="none", out="out", **BASE | {"lr": 1e30})
    assert all(x.isfinite().all() for x in load_file("out/checkpoint.safetensors").values())


def test_the_best_validation_epoch_is_the_one_that_is_saved(data, monkeypatch):
    def saved(scores, **settings):
        remaining = iter(scores)
        monkeypatch.setattr(Episodic, "validate", lambda self: next(remaining))
        result = run(
            "patsiml", data=data, text="none", **BASE | {"schedule": "constant"} | settings
        )
        return result["best_epoch"], weights(result)

    (best, kept), (_, first), (_, last) = (
        saved([1, 3, 2, 2]),
        saved([1, 3], epochs=1),
        saved(range(4)),
    )
    assert best == 1
    torch.testing.assert_close(kept, first, atol=0, rtol=0)
    assert not all(last[0][key].equal(value) for key, value in kept[0].items())


def test_batch_norm_learns_in_training_and_is_fixed_in_testing(data, keep_last):
    settings = BASE | {
        "data": data,
        "backbone": "test_resnet:random",
        "finetune": True,
        "epochs": 1,
    }
    result = run("protonet", **settings)
    (norm, *_) = (m for m in load_backbone(result["run"]).modules() if hasattr(m, "running_var"))
    assert norm.num_batches_tracked == 5  # one for each training episode, and none for validation
    assert [row["label"] for row in result["references"]] == ["whitening"]
    assert not norm.running_var.eq(1).any()
    assert evaluate_run(result["run"])["accuracy"] == result["accuracy"]
    assert not [path for path in cache_dir().iterdir() if path.name.startswith((".", "valid"))]


def test_the_training_seed_draws_a_random_backbone_that_is_to_be_trained(data):
    def start(seed):
        result = run(
            "protonet", data=data, **BASE | {"finetune": True, "epochs": 0}, train_seed=seed
        )
        return load_backbone(result["run"]).model.patch_embed.proj.weight

    assert start(1).equal(start(1)) and not start(1).equal(start(2))


def test_a_module_is_tuned_as_a_copy_and_given_again_to_reload(data, keep_last):
    def network():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.BatchNorm2d(8))

    module = network()
    before = deepcopy(module.state_dict())
    frozen = run("dn4", data=data, **BASE | {"backbone": module})
    tuned = run("dn4", data=data, **BASE | {"backbone": module, "finetune": True})
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training
    trained = load_run(tuned["run"], backbone=module).extractor().encoder.backbone
    assert not next(trained.parameters()).equal(module[0].weight)
    for result, again in ((frozen, module), (tuned, network())):
        assert evaluate_run(result["run"], backbone=again)["accuracy"] == result["accuracy"]
        with pytest.raises(InputError, match="give it again"):
            evaluate_run(result["run"])
    with pytest.raises(InputError, match="other weights"):
        evaluate_run(frozen["run"], backbone=network())


def test_an_augmentation_depends_on_its_seed_episode_and_image_alone():
    tuner = TrainingPictures(None, load_backbone(TINY, 32).preprocess, augment=True, seed=0)
    picture = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    first, *others, again = (
        tuner.augment(picture, *key) for key in [(1, 2), (2, 2), (1, 3), (1, 2)]
    )
    assert np.array_equal(first, again)
    assert not any(np.array_equal(first, other) for other in (picture, *others))


def test_a_tuned_backbone_has_its_own_features_and_remembers_its_classes(data, keep_last):
    result = run("patsiml", data=data, **BASE | FINETUNE)
    start, tuned = load_backbone(TINY, 32), load_backbone(result["run"])
    assert not start.model.patch_embed.proj.weight.equal(tuned.model.patch_embed.proj.weight)
    assert len({entry["key"] for entry in list_cache()}) == 2
    with pytest.raises(InputError, match="would leak"):
        run("protonet", data=data, split_seed=1, **BASE | {"backbone": result["run"]})


def test_checkpointing_changes_no_loss_and_mixed_precision_little(data):
    def loss(**changes):
        settings = BASE | FINETUNE | {"epochs": 1} | changes
        return run("patsiml", data=data, **settings)["history"][1]["loss"]

    plain = loss()
    assert loss(grad_checkpointing=True) == pytest.approx(plain, rel=1e-5)
    assert loss(precision="bf16") == pytest.approx(plain, rel=0.1)
    assert loss(augment=False) != plain


def test_workers_change_no_result_and_name_an_unreadable_image(data, keep_last, monkeypatch):
    settings = BASE | FINETUNE | {"data": data, "epochs": 2}
    alone, helped = (run("patsiml", **settings, workers=count) for count in (0, 1))
    assert helped["history"] == alone["history"]
    torch.testing.assert_close(weights(helped), weights(alone), atol=0, rtol=0)

    def unreadable(self, episodes):
        raise InputError(f"Cannot read it in a worker: {get_worker_info() is not None}.")

    monkeypatch.setattr(TrainingPictures, "__call__", unreadable)
    with pytest.raises(InputError, match=r"^Cannot read it in a worker: True. `pgfsl data check`"):
        run("patsiml", **settings, workers=1)


def test_two_processes_match_one(data, monkeypatch):
    def in_two(*words, **how):
        return json.loads(in_two_processes(*words, "--json", **how).stdout)

    settings = BASE | FINETUNE | {"data": data, "epochs": 2}
    two = in_two("run", "patsiml", *flags(settings), "--workers=1", launcher="accelerate")
    one = run("patsiml", **settings)
    for row, expected in zip(two["history"][1:], one["history"][1:], strict=True):
        assert row == pytest.approx(expected, rel=1e-3)

    many = run("dn4", data=data, **BASE | {"episodes": 700})  # several batches
    monkeypatch.setenv("PGFSL_CACHE", "empty")
    shared = in_two("eval", many["run"])
    assert (shared["accuracy"], shared["ci95"]) == (many["accuracy"], many["ci95"])


@pytest.mark.parametrize(
    ("architecture", "data", "shot", "expected"),
    [
        ("vit_small", "mini-imagenet", 1, ("sym", 1, 224)),
        ("vit_small", "mini-imagenet", 5, ("sym", 196, 224)),
        ("vit_small", "tiered-imagenet", 1, ("sym", 9, 224)),
        ("vit_small", "cifar-fs", 5, ("sym", 25, 84)),
        ("swin_tiny", "tiered-imagenet", 5, ("rw", 49, 224)),
    ],
)
def test_the_paper_preset_goes_by_backbone_and_data(architecture, data, shot, expected):
    given = {"preset": "paper", "data": data, "shot": shot}
    config = RunConfig.resolve("patsiml", given, architecture=architecture)
    assert (config.options.norm, config.options.top_l, config.encoder.image_size) == expected
    assert config.options.variant == "literal" and config.recipe.finetune


def test_a_frozen_run_draws_the_episodes_and_weights_that_version_1_did():
    stored = Path(__file__).parents[1] / "stored" / "version_1"
    settings = json.loads((stored / "unfinished/config.json").read_text())["settings"]
    settings |= {"data": stored / "photos", "backbone": stored / "pretrained", "figures": False}
    result = run("prototypeformer", **settings)
    expected = json.loads((stored / "answers.json").read_text())["unfinished"]
    torch.testing.assert_close(result["history"], expected, rtol=1e-3, atol=1e-4)
    new, old = (
        json.loads(Path(folder, "episodes.json").read_text())
        for folder in (result["run"], stored / "prototypeformer")
    )
    assert new == old | {"version": 2}
