import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, pgfsl_json, random_episode, write_classes
from tiny_clip import CLIP
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch_geometric.data import Batch

from pgfsl import InputError, create_method
from pgfsl.graph import episode_graph
from pgfsl.methods import check_method
from pgfsl.methods.fusion_ridge import Constants, ridge, solve


@pytest.mark.parametrize(
    "options",
    [{}, {"transductive": True}, {"clip": "none"}, {"transductive": True, "propagation": "voting"}],
)
def test_contract(options):
    check_method("fusion", **options)


@given(st.integers(1, 9), st.integers(1, 9))
def test_ridge_is_the_minimum_of_its_objective(images, channels):
    x, targets, weights = (torch.rand(images, n).double() for n in (channels, 3, 1))
    w = ridge(x, targets, weights, 0.3)
    assert_close(x.T @ (weights * (x @ w - targets)), -0.3 * w)


def test_head_follows_the_documented_equations():
    rng, y, c = np.random.default_rng(0), np.array([0, 0, 0, 1, 2, 2]), Constants()
    sets = {"global": 7, "clip": 40, "concepts": 40}
    x = {k: normalize(torch.tensor(rng.normal(size=(10, d)))).numpy() for k, d in sets.items()}
    text = normalize(torch.tensor(x["clip"][[0, 3, 4]] * 0.05 + x["clip"].mean(0))).numpy()
    shots, labels = np.bincount(y), np.eye(3)[y]
    a, z = 1 / (3 * shots[y]), 100 * x["clip"] @ text.T
    factors = np.array([0, 0.25, 0.5, 1, 2])
    odds = [np.prod(np.exp(s * z[range(6), y]) / np.exp(s * z[:6]).sum(1)) for s in factors]
    trust = factors @ odds / np.sum(odds)
    part = 1 / (1 + np.exp(-c.clip_by_trust * trust))
    views, spreads = [], []
    for name, share in ("global", 1 - part), ("concepts", part):
        centred = x[name] - a @ x[name][:6]
        spreads.append(a @ (centred[:6] ** 2).sum(1) / (1 - a @ a))
        views.append(centred * np.sqrt(share / spreads[-1]))
    phi, rare = np.hstack(views), 1 / shots
    scale = c.scale * (3 / 5) ** c.scale_by_ways * np.prod(spreads) ** (c.scale_by_spread / 2)
    scale *= np.exp(c.scale_by_shots * (rare.mean() - 1) + c.scale_by_trust * trust)
    targets = scale * np.exp(c.scale_by_rarity * (rare - rare.mean())) * (labels - 1 / 3)
    targets -= c.names_residual * c.names * trust * z[:6]
    weighted = 6 * a * phi[:6].T
    w = np.linalg.solve(weighted @ phi[:6] + c.ridge * np.eye(47), weighted @ targets)
    expected = phi[6:] @ w + c.names * trust * (z[6:] - c.names_centring * a @ z[:6])

    support, query = ({k: torch.tensor(v[s]) for k, v in x.items()} for s in np.s_[:6, 6:])
    support = {name: x[None] for name, x in support.items()}
    head = solve(support, torch.tensor(labels)[None], torch.tensor(text)[None])
    assert 0.1 < trust < 1.9
    assert_close(head(query).numpy(), expected)


def clusters(shots, queries, noise):
    centres = torch.randn(len(shots), 64)
    ys = [torch.repeat_interleave(torch.tensor(counts)) for counts in (shots, queries)]
    support, query = (centres[y] + noise * torch.randn(len(y), 64) for y in ys)
    return centres, (support, ys[0], query), ys[1]


def right(graph, y, **options):
    return (create_method("fusion", channels=64, **options)(graph).argmax(1) == y).float().mean()


def test_true_names_help_and_shuffled_ones_change_nothing():
    centres, episode, y = clusters([1] * 5, [40] * 5, noise=2)
    named, plain = episode_graph(*episode, text=centres), episode_graph(*episode)
    assert right(named, y) > right(plain, y) + 0.1
    method = create_method("fusion", channels=64)
    assert_close(method(episode_graph(*episode, text=centres.roll(1, 0))), method(plain))
    assert_close(create_method("fusion", channels=64, names=False)(named), method(plain))


def test_a_class_with_one_shot_is_not_swamped():
    _, episode, y = clusters([1, 50, 50], [60, 0, 0], noise=1)
    assert right(episode_graph(*episode), y) > 0.9


def test_votes_batch_and_are_silent_among_few_queries():
    graphs = [random_episode(shots, n, 0) for shots, n in (((1, 2), 12), ((1, 1, 1), 3))]
    plain, voting = (
        create_method("fusion", channels=8, transductive=t, propagation="voting")
        for t in (False, True)
    )
    batch = voting(Batch.from_data_list(graphs))
    assert_close(batch[:12, :2], voting(graphs[0]))
    assert not batch[:12, :2].allclose(plain(graphs[0]))
    assert_close(batch[12:], plain(graphs[1]))


def test_identical_images_give_even_odds():
    graph = episode_graph(torch.ones(2, 8), [0, 1], torch.ones(3, 8))
    logits = create_method("fusion", channels=8)(graph)
    assert_close(logits.softmax(1), torch.full((3, 2), 0.5), atol=1e-3, rtol=0)


def test_names_of_another_width_are_refused():
    with pytest.raises(InputError, match="not 5 wide"):
        create_method("fusion", channels=8)(random_episode(text=torch.randn(3, 5)))


@pytest.mark.parametrize(("names", "named"), [(["ant", "bee"], True), (["c01", "c02"], False)])
def test_run_needs_neither_training_classes_nor_names(tmp_path, names, named):
    result = pgfsl_json(
        *("run", "fusion", "--data", write_classes(tmp_path, names, noise=10), "--no-figures"),
        *("--backbone", TINY, "--image-size", 32, "--clip", CLIP),
        *("--way", 2, "--queries", 3, "--episodes", 4),
    )
    assert result["accuracy"] == 100
    others = [other["label"] for other in result["references"]]
    assert others == ["prototypes, CLIP", *["zero-shot, CLIP"] * named]
