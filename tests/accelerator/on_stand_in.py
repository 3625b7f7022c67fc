"""Everything runs on the stand-in for a GPU, and gives what it gives on the CPU.

test_stand_in.py runs this file in a process of its own. To run a part, name the file to pytest.
"""

import os
import threading
from contextlib import suppress
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import stand_in
import torch
from support import TINY, WORDS, write_classes
from torch.testing import assert_close

from pgfsl import FewShotClassifier
from pgfsl.data import EpisodeSpec, Features, as_images, sample_episodes
from pgfsl.devices import pick_precision, pick_workers
from pgfsl.encoders import Encoder, encoder, load_backbone, pictures
from pgfsl.experiments import run
from pgfsl.graph import NodeType
from pgfsl.methods import Needs, create_method, list_methods
from pgfsl.methods.base import NoEdgesError
from pgfsl.methods.options import CONCEPTS, GLOBAL, LAYERS, PATCHES
from pgfsl.ops.transfers import on_host, upload
from pgfsl.training import loop, workers
from pgfsl.training.pretrain import pretrain

WIDTH, CLASSES, ITEMS = 16, 5, 60
CLOSE = {"check_device": False, "rtol": 1e-3, "atol": 1e-3}
VARIANTS = [
    ("patsiml", {"variant": "literal", "top_l": 2}),
    ("patsiml", {"edges": "complete", "visual_loss": 0.5}),
    ("prototypeformer", {"variant": "literal", "prototype": "subsets", "distance": "l2"}),
    ("fusion", {"transductive": True}),
]
RUN = {"backbone": TINY, "image_size": 32, "precision": "fp32", "figures": False}
RUN |= {"way": 3, "shot": 2, "queries": 2, "episodes": 4, "val_episodes": 2}
RUN |= {"epochs": 1, "train_episodes": 4, "batch_episodes": 2}
PRETRAIN = {"width": 32, "depth": 1, "head_width": 16, "head_outputs": 16, "precision": "fp32"}
PRETRAIN |= {"epochs": 1, "batch_size": 16, "micro_batch": 8, "local_views": 1, "drop_path": 0.3}


@pytest.fixture
def device():
    return stand_in.DEVICE


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), count=4)


def test_the_stand_in_keeps_a_gpus_rules(device):
    x = torch.arange(4.0, device=device)
    for mixed in (
        lambda: x + torch.ones(4),
        lambda: torch.ones(4)[x.long()],
        lambda: x.index_select(0, torch.tensor([1])),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(x)
    stand_in.syncs.clear()
    torch.ones(4).pin_memory().to(device, non_blocking=True) * x.softmax(0) * torch.tensor(2.0)
    assert not stand_in.syncs
    waits = x.tolist, x.cpu, x.nonzero, x.unique, x.long().bincount
    for wait in (*waits, lambda: x[x > 1], lambda: bool(x[0]), lambda: x.new_tensor([1])):
        wait()
    torch.repeat_interleave(x.long())
    assert len(stand_in.syncs) == 9


def test_the_hosts_copy_follows_changes_on_either_side(device):
    source = torch.arange(3)
    moved = upload(source, device)
    source += 5
    stand_in.syncs.clear()
    assert on_host(moved).tolist() == [0, 1, 2] and not stand_in.syncs
    moved[1:] *= 2
    assert on_host(moved).tolist() == [0, 2, 4]
    on_host(moved).zero_()
    assert on_host(moved).tolist() == [0, 2, 4]


def test_a_graph_that_is_moved_or_edited_has_the_right_views(device):
    features, labels = random_features(Needs(patches=True))
    graph = features.graph(sample_episodes(labels, EpisodeSpec(2, 1, 2), 2))
    moved = graph.clone().to(device)
    assert_close(moved.tokens(NodeType.QUERY_PATCH), graph.tokens(NodeType.QUERY_PATCH), **CLOSE)
    for each in (graph, moved):
        each.support_y = 1 - each.support_y
        each.node_type[0] = NodeType.PROTOTYPE
    assert_close(moved.support_class, graph.support_class, **CLOSE)
    assert_close(moved.tokens(NodeType.PROTOTYPE), graph.tokens(NodeType.PROTOTYPE), **CLOSE)


def test_auto_is_bf16_only_where_the_card_has_it_natively(device, monkeypatch):
    assert pick_precision("auto", device) == "fp32"  # though it would emulate bf16
    monkeypatch.setattr(stand_in.Module, "native_bf16", True)
    assert [pick_precision(name, device) for name in ("auto", "fp32")] == ["bf16", "fp32"]


@pytest.mark.parametrize(("cores", "processes", "count"), [(1, 1, 1), (32, 4, 7), (96, 1, 16)])
def test_processes_share_the_cores_for_their_workers(cores, processes, count, device, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert pick_workers(device) == count
    assert pick_workers(device, 0) == pick_workers(torch.device("cpu")) == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_encoder_is_one_stream_of_full_batches_behind_the_decoding(precision, monkeypatch):
    monkeypatch.setattr(encoder, "GPU_BATCH_SIZE", 4)
    monkeypatch.setattr(pictures, "BLOCK_IMAGES", 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pixels = np.random.default_rng(0).integers(256, size=(18, 32, 32, 3), dtype=np.uint8)
    images, decoded, passes = as_images(pixels), threading.Event(), []
    load, own = images.load, Encoder(load_backbone(TINY, 32), precision=precision)
    images.load = lambda i, size: (decoded.set() if i == 17 else None) or load(i, size)
    tokens, _ = own.backbone.tokens, own.shapes

    def watched(x, **keywords):
        assert decoded.wait(30), "the last block is decoded before the first is encoded"
        passes.append((len(x), threading.current_thread()))
        return tokens(x, **keywords)

    monkeypatch.setattr(type(own), "key", "")
    monkeypatch.setattr(own.backbone, "tokens", watched)
    stand_in.syncs.clear(), stand_in.pinned.clear()
    pooled = np.concatenate([block.pooled for block in own.encode(images)])
    assert passes == [(4, threading.main_thread())] * 5  # the last is padded to the same shape
    assert len(stand_in.syncs) == 3  # one for each block
    assert {dtype for dtype, rank in stand_in.pinned if rank == 4} == {torch.uint8}
    monkeypatch.undo()
    on_cpu = Encoder(load_backbone(TINY, 32), precision="fp32", device="cpu")
    expected = [block.pooled for block in on_cpu.encode(as_images(pixels))]
    assert_close(
        pooled, np.concatenate(expected), atol=1e-4 if precision == "fp32" else 0.1, rtol=0
    )


def random_features(needs):
    rng, labels = np.random.default_rng(0), np.arange(ITEMS) % CLASSES

    def rows(*shape):
        centres = rng.normal(size=(CLASSES, *shape))
        return (centres[labels] + rng.normal(size=(ITEMS, *shape))).astype(np.float32)

    extra = {name: rows(WIDTH) for name in [*needs.backbones, *[CONCEPTS] * bool(needs.concepts)]}
    extra |= {LAYERS: rows(4, WIDTH)} if needs.layers else {}
    text = rows(WIDTH)[:CLASSES] if needs.text else None
    return Features(rows(WIDTH), rows(4, WIDTH) if needs.patches else None, text, extra), labels


def outputs(method, device):
    """Logits, loss and gradients of a ragged batch by both routes, and the logits of a head."""
    features, labels = random_features(method.options.needs())
    episodes = sample_episodes(labels, EpisodeSpec((2, 4), (1, 3), 2, unlabelled=1), 3)
    method, graph = deepcopy(method).to(device), features.graph(episodes, device)
    method.prepare(lambda: [graph, graph]) if method.prepares else None
    graph.x.requires_grad_()  # as in fine-tuning
    out = {"logits": method(graph), "loss": method.loss(graph)}
    if out["loss"].requires_grad:
        out["loss"].backward()
        out["gradients"] = [p.grad for p in (graph.x, *method.parameters()) if p.grad is not None]
    with suppress(NoEdgesError):
        out["explicit"] = method.loss(method.with_edges(graph))

    sets = {GLOBAL: features.pooled, PATCHES: features.patches, **features.extra}
    support, query, pile = (
        {name: torch.from_numpy(x[rows]).to(device) for name, x in sets.items() if x is not None}
        for rows in (slice(10), slice(10, 16), slice(16, 30))
    )
    text = None if features.text is None else torch.from_numpy(features.text).to(device)
    with torch.no_grad():
        head = method.fit_features(support, torch.from_numpy(labels[:10]).to(device), text, pile)
        return out | {"head": head(query)}


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in list_methods()] + VARIANTS)
def test_every_method_gives_what_it_gives_on_the_cpu(name, options, device):
    method = create_method(name, channels=WIDTH, text_channels=WIDTH, **options).eval()
    actual = outputs(method, device)
    assert actual["logits"].device == device
    assert_close(actual, outputs(method, "cpu"), **CLOSE)


@pytest.fixture
def last_step(monkeypatch):
    """The host's waits from the end of one training step to the end of the next."""
    ends = []
    progress = loop.progress

    def watched(*args, **keywords):
        bar = progress(*args, **keywords)
        bar.update = lambda: ends.append(len(stand_in.syncs))
        return bar

    monkeypatch.setattr(loop, "progress", watched)
    return lambda: stand_in.syncs[ends[0] : ends[1]]


def assert_same_history(result, expected):
    assert_close(result["history"], expected["history"], rtol=1e-3, atol=1e-5)


@pytest.fixture
def loaders(monkeypatch):
    """The workers of each training loader. The stand-in's machine has one core to spare."""
    counts, loader = [], workers.DataLoader

    def watched(*args, **keywords):
        counts.append(keywords["num_workers"])
        return loader(*args, **keywords)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2), raising=False)
    monkeypatch.setattr(workers, "DataLoader", watched)
    stand_in.pinned.clear()
    return counts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("patsiml", {}),
        ("patsiml", {"finetune": True}),
        ("patsiml", {"preset": "paper", "top_l": 1, "shot": 3, "queries": 1}),
        ("prototypeformer", {"hidden_channels": 16}),
    ],
)
def test_a_run_equals_the_cpus_and_waits_once_a_step(name, options, data, last_step, loaders):
    settings = RUN | options | {"data": data}
    if name == "patsiml":
        vectors = np.random.default_rng(0).normal(size=(len(WORDS), 4))
        np.savetxt("words.txt", np.column_stack([WORDS, vectors]), "%s")
        settings["text"] = "words.txt"
    result = run(name, **settings)
    assert len(last_step()) == 1, last_step()
    assert loaders == [1] * bool(options.keys() & {"finetune", "preset"})
    assert {dtype for dtype, rank in stand_in.pinned if rank == 4} == {torch.uint8}
    expected = run(name, **settings, device="cpu")
    assert_same_history(result, expected)
    assert result["accuracy"] == pytest.approx(expected["accuracy"])


@pytest.mark.parametrize("objective", ["ibot", "supervised"])
def test_pretraining_equals_the_cpus_and_waits_once_a_step(objective, data, last_step, loaders):
    result = pretrain(data=data, objective=objective, **PRETRAIN)
    assert len(last_step()) == 1, last_step()
    assert {dtype for dtype, rank in stand_in.pinned if rank == 4} == {torch.uint8, torch.bool}
    assert_same_history(result, pretrain(data=data, objective=objective, device="cpu", **PRETRAIN))
    assert loaders == [1, 0]


def test_auto_trains_in_bf16_on_a_card_that_has_it(data, monkeypatch):
    monkeypatch.setattr(stand_in.Module, "native_bf16", True)
    tuning = RUN | {"data": data, "finetune": True, "train_episodes": 1, "workers": 0}
    for train, settings in (
        (partial(run, "dn4"), tuning),
        (pretrain, PRETRAIN | {"data": data, "batch_size": 32, "micro_batch": 32, "workers": 0}),
    ):
        mixed = train(**settings | {"precision": "auto"})["history"][-1]["loss"]
        exact = train(**settings, device="cpu")["history"][-1]["loss"]
        assert 1e-5 < abs(mixed / exact - 1) < 0.1


@pytest.mark.parametrize("method", ["fusion", "dn4"])
def test_a_classifier_answers_as_on_the_cpu(method, data, monkeypatch):
    paths = sorted(data.glob("*/*.png"))[:12]
    settings = {"method": method, "backbone": TINY, "image_size": 32, "precision": "fp32"}
    settings |= {"clip": "none"} if method == "fusion" else {}

    def answers(device):
        monkeypatch.setenv("PGFSL_CACHE", device)
        classifier = FewShotClassifier(**settings, device=device)
        classifier.fit(paths[::2], [path.parent.name for path in paths[::2]]).save("saved.pgfsl")
        return FewShotClassifier.load("saved.pgfsl", device=device).predict_proba(paths[1::2])

    assert_close(answers(stand_in.NAME), answers("cpu"), **CLOSE)
