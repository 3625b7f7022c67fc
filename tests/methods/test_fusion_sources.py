"""Fusion's weighing of its sources."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, write_classes
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from pgfsl import FewShotClassifier, create_method
from pgfsl.graph import episode_graph
from pgfsl.methods import fusion_readings, method_options
from pgfsl.methods.class_patches import Support
from pgfsl.methods.fusion_readings import find_patches, read_views
from pgfsl.methods.options import DINOV2_S
from pgfsl.nn import SourceGate
from pgfsl.nn.source_gate import Readings
from pgfsl.training.pile.gate import GateObjective
from pgfsl.training.pile.sampling import Encoded

WAYS, WIDTH = 6, 48


def images(y, source, centres):
    """Sets in which only ``source`` tells the classes apart. Patches show it in a few places."""
    sets = {"global": torch.randn(len(y), WIDTH), "layers": torch.randn(len(y), 4, WIDTH)}
    sets["patches"] = torch.randn(len(y), 16, WIDTH)
    sets["global"] += 0.15 * centres[y]
    if source == "patches":
        places = torch.rand(len(y), 16).argsort(1) < 4
        sets["patches"] += 2 * places[..., None] * centres[y, None]
    else:
        sets[source] += centres[y].view(len(y), *[1] * (sets[source].dim() - 2), WIDTH)
    return sets


def accuracy(source, **options):
    torch.manual_seed(0)
    centres, y = torch.randn(WAYS, WIDTH), torch.arange(WAYS).repeat(25)
    support, query = images(y[:30], source, centres), images(y, source, centres)
    head = create_method("fusion", channels=WIDTH, **options).fit_features(support, y[:30])
    return (head(query).argmax(1) == y).float().mean()


@pytest.mark.parametrize("source", ["layers", "patches"])
def test_a_source_that_the_support_bears_out_is_used(source):
    assert accuracy(source, weighing="fixed") < 0.5
    assert accuracy(source, weighing="evidence") > 0.8


def test_useless_sources_do_no_harm():
    assert accuracy("global", weighing="evidence") >= accuracy("global", weighing="fixed") - 0.01


@given(st.lists(st.integers(1, 4), min_size=2, max_size=7), st.integers(2, 9))
def test_readings_equal_a_loop_over_left_out_images(shots, width):
    y = torch.repeat_interleave(torch.tensor(shots))
    views, ways = [torch.randn(len(y), width).double() for _ in range(2)], len(shots)
    labels = one_hot(y, ways + 1).double()[None]  # with an absent class
    found = read_views([x[None] for x in views], torch.zeros(2).bool(), labels, None)

    tested, crowding = [i for i in range(len(y)) if shots[y[i]] > 1], []
    for view, x in enumerate(views):
        scores = torch.zeros(len(tested), ways).double()
        for row, i in enumerate(tested):
            for c in range(ways):
                others = x[(y == c) & (torch.arange(len(y)) != i)].sum(0)
                scores[row, c] = torch.cosine_similarity(x[i], others, dim=0)
        scores -= scores.mean(1, keepdim=True)
        right = (3 * scores / scores.square().mean().sqrt()).softmax(1)[
            range(len(tested)), y[tested]
        ]
        assert_close(found.accuracy[0, view], right.mean().nan_to_num())
        means = normalize(torch.stack([x[y == c].mean(0) for c in range(ways)]))
        cosines, free = (means @ means.T)[~torch.eye(ways).bool()], max(ways * (ways - 3) / 2, 0)
        crowding.append(float((cosines.var(correction=0) + 1e-3).log()) * free / (free + 10))
    assert found.crowding[0].tolist() == pytest.approx(
        np.array(crowding) - np.mean(crowding), abs=1e-9
    )
    assert float(found.reliability) == pytest.approx(len(tested) / (len(tested) + 10))


def test_a_support_that_shows_nothing_leaves_the_weights():
    gate, prior = SourceGate(), torch.randn(2, 3)
    for parameter in gate.parameters():
        torch.nn.init.normal_(parameter)
    nothing = Readings(torch.zeros(2), torch.rand(2, 3), torch.zeros(2, 3), None, torch.zeros(2, 2))
    weights = gate(nothing, prior, torch.arange(3))
    assert_close(tuple(weights), (prior.softmax(1), torch.ones(2), torch.ones(2), torch.zeros(2)))


def test_the_cues_tell_a_narrow_domain_and_clutter_from_whole_objects():
    def cues(patches):
        counts = torch.full((10,), 16)
        support = Support(patches.flatten(0, 1), counts, patches.mean(1), torch.arange(10))
        return (find_patches(support)[1].cues[0] > 0).tolist()

    objects = torch.randn(10, 1, WIDTH) + 0.5 * torch.randn(10, 16, WIDTH)
    assert cues(objects) == [False, False]
    assert cues(objects + 2 * torch.randn(WIDTH)) == [True, False]
    assert cues(torch.randn(10, 4, WIDTH).repeat_interleave(4, 1)) == [False, True]


def test_a_large_class_is_sampled_whatever_its_order_and_on_either_route(monkeypatch):
    monkeypatch.setattr(fusion_readings, "MAX_SHOTS", 3)
    y, order = torch.tensor([0] * 7 + [1] * 2), torch.randperm(9)
    support, query = torch.randn(9, 4, 8), torch.randn(5, 4, 8)
    method, graph = create_method("fusion", channels=8), episode_graph(support, y, query)
    read = method.patch_weights(graph).view(9, 4).sum(1).round()
    assert [read[:7].sum(), read[7:].sum()] == [3, 2]
    for same in episode_graph(support[order], y[order], query), method.with_edges(graph):
        assert_close(method(same), method(graph), atol=1e-3, rtol=1e-3)


def test_cues_are_read_only_with_the_backbone_that_the_gate_was_fitted_on(tmp_path):
    def weighing(**given):
        return method_options("fusion").defaults(given).get("weighing", "cues")

    assert (
        weighing() == weighing(backbone=DINOV2_S) == weighing(backbone=TINY, network="f") == "cues"
    )
    assert weighing(backbone=TINY) == weighing(image_size=112) == "evidence"
    folder = write_classes(tmp_path, ["ant", "bee"])
    classifier = FewShotClassifier.open(folder, backbone=TINY, image_size=32, clip="none")
    assert classifier.model_.pipeline.options["weighing"] == "evidence"


def test_training_raises_the_share_of_a_source_that_always_helps():
    y = torch.arange(WAYS).repeat(12)
    data = Encoded(images(y, "patches", torch.randn(WAYS, WIDTH)), y.numpy(), tuple("abcdef"), None)
    objective = GateObjective([data], [], 8, 0)
    optimizer = torch.optim.Adam(objective.parameters(), 0.05)

    def loss():
        return sum(group.loss(objective.gate) for group, _ in objective.groups)

    before = loss().item()
    for batch in objective.batches(0):
        optimizer.zero_grad()
        sum(objective(i, 0)["loss"] for i in batch).backward()
        optimizer.step()
    assert loss() < 0.8 * before
