"""What a spawned worker is sent."""

import pickle
from copy import deepcopy
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY

from pgfsl.data import EpisodeSpec, Features, as_images, sample_episodes
from pgfsl.encoders import load_backbone
from pgfsl.row_cache import Table
from pgfsl.training.finetune import TrainingPictures

PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)


def sent(value, *, by_path):
    """What the worker gets: ``multiprocessing`` pickles all that it sends with this class."""
    message = ForkingPickler.dumps(value)
    assert (len(message) < PIXELS.nbytes / 10) == by_path
    return pickle.loads(message)


def mapped(mode="r"):
    np.save("pixels.npy", PIXELS)
    return np.load("pixels.npy", mmap_mode=mode)


@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[..., ::-1], np.s_[7:], np.s_[::-2, 3:], np.s_[:, :, :, 1]]
)
def test_any_view_of_mapped_pixels_goes_by_path(view):
    images = sent(as_images(np.asarray(mapped()[view])), by_path=True)
    assert np.array_equal(images.items, PIXELS[view])


def test_a_fine_tuning_worker_gets_no_pixels_and_no_model():
    images = as_images(mapped()).take(range(10, 40))
    pictures = TrainingPictures(images, load_backbone(TINY, 32).preprocess, augment=True, seed=0)
    episodes = sample_episodes(np.arange(30) % 3, EpisodeSpec(2, 1, 2), 1)
    assert torch.equal(sent(pictures, by_path=True)(episodes), pictures(episodes))


def test_cached_features_go_by_path():
    table, keys = Table(Path("table"), "rows", (3072,), np.float32, {}), np.arange(120).view("V16")
    table.append(keys.tolist(), rows := PIXELS.reshape(60, -1))
    features = Features(table.find(keys[::-1].tolist()), extra={"own": mapped()})
    features = sent(features, by_path=True)
    assert np.array_equal(features.pooled[np.arange(60)], rows[::-1])
    assert np.array_equal(features.extra["own"], PIXELS)


def test_an_array_that_its_file_no_longer_holds_goes_whole():
    changed = mapped("c")
    changed[5] = 0
    assert not sent(as_images(changed), by_path=False).items[5].any()
    images = as_images(mapped())
    Path("pixels.npy").unlink()
    assert np.array_equal(sent(images, by_path=False).items, PIXELS)
    np.save("pixels.npy", 255 - PIXELS)
    assert np.array_equal(sent(images, by_path=False).items, PIXELS)


def test_other_pickles_and_copies_outlive_the_file():
    images = as_images(mapped())
    message, copy = pickle.dumps(images), deepcopy(images)
    Path("pixels.npy").write_bytes(b"")
    assert np.array_equal(pickle.loads(message).items, PIXELS)
    assert np.array_equal(copy.items, PIXELS)
