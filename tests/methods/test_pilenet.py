"""The shipped network, on clusters that it has never seen; and training another."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, WORDS, flags, pgfsl_json, refusal, write_classes
from tiny_clip import CLIP
from torch.testing import assert_close
from torch_geometric.explain.algorithm.utils import set_masks

from pgfsl import FewShotClassifier, create_method
from pgfsl.experiments import study
from pgfsl.graph import EdgeType, episode_graph
from pgfsl.graph.views import view_edges
from pgfsl.methods import LinearHead
from pgfsl.methods.pile import SHIPPED
from pgfsl.methods.pile_head import RIDGE, _ridge
from pgfsl.methods.pile_views import NEIGHBOURS, pile_graphs, pile_views
from pgfsl.nn.evidence import ViewGraphs
from pgfsl.training.pile.job import train_pile_network


class Clusters:
    def __init__(self, ways=8, noise=2.0):
        self.centres, self.noise = torch.randn(2 * ways, 64), noise
        self.ways, self.y = ways, torch.arange(ways)
        self.support = self.draw(self.y)

    def draw(self, y):
        return {"global": self.centres[y] + self.noise * torch.randn(len(y), 64)}

    def head(self, pile=None, transductive=True):
        method = create_method("pilenet", channels=64, transductive=transductive)
        return method.fit_features(self.support, self.y, unlabelled=pile)


def errors(logits, y):
    return int(((logits.argmax(1) != y) & (y < logits.size(1))).sum())


@pytest.mark.parametrize(
    "counts",
    [[30] * 8, [80, 50, 30, 20, 10, 5, 0, 0], [15] * 16],
    ids=["even", "skewed", "half strangers"],
)
def test_it_removes_errors(counts):
    y, before, after = torch.repeat_interleave(torch.tensor(counts)), 0, 0
    for task in (Clusters() for _ in range(4)):
        pile = task.draw(y)
        before += errors(task.head(transductive=False)(pile), y)
        after += errors(task.head()(pile), y)
    assert after < 0.8 * before


def test_an_image_alone_keeps_its_inductive_answer():
    task = Clusters()
    image = task.draw(task.y[:1])
    assert_close(task.head()(image).softmax(1), task.head(transductive=False)(image).softmax(1))


def test_a_head_that_learned_from_a_pile_is_linear_and_better_on_new_images():
    y, before, after = torch.arange(8).repeat(30), 0, 0
    for task in (Clusters() for _ in range(4)):
        head, new = task.head(task.draw(y), transductive=False), task.draw(y)
        assert isinstance(head, LinearHead)
        before += errors(task.head(transductive=False)(new), y)
        after += errors(head(new), y)
    assert after < 0.7 * before


@given(st.sampled_from([1, 2, 13, 60]), st.sampled_from([2, 14]), st.integers(1, 20))
def test_the_order_of_a_pile_with_copies_never_matters(count, ways, copies):
    task = Clusters(ways)
    x = task.draw(torch.randint(ways, (count,)))["global"]
    x = torch.cat([x, x[:1].expand(copies, -1)])
    order = torch.randperm(len(x))
    for answer in (
        lambda x: task.head()({"global": x}),
        lambda x: task.head({"global": x}, transductive=False)({"global": x}),
    ):
        assert_close(answer(x[order]).softmax(1), answer(x)[order].softmax(1), atol=5e-3, rtol=0)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_identical_images_give_even_odds(value):
    graph = episode_graph(torch.full((2, 8), value), [0, 1], torch.full((20, 8), value))
    odds = create_method("pilenet", channels=8)(graph).softmax(1)
    assert_close(odds, torch.full((20, 2), 0.5), atol=0.01, rtol=0)


def test_its_edges_are_in_the_graph_and_take_an_explainers_mask():
    method, x = create_method("pilenet", channels=8), torch.randn(30, 8)
    layers = {"layers": torch.randn(30, 4, 8).split([3, 27])}
    graph = method.with_edges(episode_graph(x[:3], [0, 1, 2], x[3:], features=layers))
    assert (graph.edge_type == EdgeType.VIEW).all() and graph.edge_view.max() == 5
    plain = method(graph)
    set_masks(method, torch.ones(graph.num_edges), graph.edge_index, apply_sigmoid=False)
    assert_close(method(graph), plain, atol=1e-3, rtol=1e-3)
    set_masks(method, torch.rand(graph.num_edges), graph.edge_index, apply_sigmoid=False)
    assert not method(graph).allclose(plain, atol=0.01)


@pytest.mark.parametrize("width", [3, 20])
def test_the_heads_left_out_predictions_equal_refitting(width):
    x, targets = torch.randn(8, width).double(), torch.randn(8, 2).double()
    expected = torch.linalg.solve(x[1:].T @ x[1:] + RIDGE * torch.eye(width), x[1:].T @ targets[1:])
    assert_close(_ridge(x[1:], targets[1:])[0], expected)
    assert_close(_ridge(x, targets)[1][0], x[0] @ expected)


def test_the_shipped_file_is_small():
    assert SHIPPED.stat().st_size < 50_000


def test_a_network_of_ones_own_travels_with_runs_and_classifiers_and_keys_a_study():
    sets = [write_classes(Path(n), WORDS[i::2], 8, seed=i, noise=90) for i, n in enumerate("ab")]
    small = {"backbone": TINY, "image_size": 32}

    def trained(seed):
        settings = small | {"clip": CLIP, "epochs": 2, "train_episodes": 40, "seed": seed}
        return pgfsl_json("train-pilenet", *sets, "-o", "net", *flags(settings))

    def cell():
        rows = {"own": ("pilenet", {"network": "net"})}
        settings = small | {"data": "a", "queries": 4, "episodes": 3, "shots": [1]}
        return study("compare", methods=rows, **settings)["cells"][0]

    assert [data["images"] for data in trained(0)["data"]] == [72, 72]
    first, paths = cell(), sorted(Path("a").glob("*/*"))
    classifier = FewShotClassifier(method="pilenet", options={"network": "net"}, **small)
    classifier.fit(paths[::8], WORDS[::2]).save("c")
    shipped = FewShotClassifier(method="pilenet", **small).fit(paths[::8], WORDS[::2])
    expected = classifier.predict_proba(paths)
    assert abs(shipped.predict_proba(paths) - expected).max() > 0.01
    trained(1)
    assert cell()["runs"] != first["runs"]
    Path("net").unlink()
    assert pgfsl_json("eval", first["runs"][0])["accuracy"] == first["accuracy"]
    assert_close(FewShotClassifier.load("c").predict_proba(paths), expected)
    assert "not a readable pgfsl pile network" in refusal(
        "run", "pilenet", "--network", paths[0], *flags(small)
    )
    assert str(paths[0]) in refusal("train-pilenet", *sets, "-o", paths[0])


def test_training_from_random_weights_lowers_the_loss(tmp_path):
    y = torch.arange(12).repeat(20)
    features = torch.randn(12, 64)[y] + 2 * torch.randn(240, 64), y
    settings = {"epochs": 2, "train_episodes": 150, "max_pile": 160, "clip": "none", "lr": 0.01}
    history = train_pile_network([features], tmp_path / "net", **settings)["history"]
    assert history[-1]["loss_ratio"] < 0.9  # it starts at 1


@pytest.mark.parametrize("names", [(), ("other",), ("layers",), ("other", "layers", "b_layers")])
def test_shared_cosines_give_the_graphs_that_each_view_gives_alone(names):
    sets = {n: torch.randn(30, *[4] * n.endswith("layers"), 6).double() for n in ("global", *names)}
    vectors, votes = pile_views(sets)[0], torch.rand(30, 3).double()
    shared, alone = pile_graphs(sets)[0], ViewGraphs(vectors, *view_edges(vectors, NEIGHBOURS))
    torch.testing.assert_close(*((g.statistics(), g.kernel_sums(votes)) for g in (shared, alone)))
