"""PatSiML's tuned variant: its equations, and what its edges and its gates are for."""

from math import isqrt

import pytest
import torch
from support import assert_same_with_gradients, random_episode
from torch import cosine_similarity
from torch.nn.functional import normalize
from torch.testing import assert_close

from pgfsl import create_method
from pgfsl.graph import EdgeType, NodeType, episode_graph, keep_edges


def patch_weights(units, y, options):
    """Each image's weights, a patch at a time."""
    weights = []
    for i, own in enumerate(units):
        contrast = []
        for patch in own:
            best = [(other @ patch).max() for other in units]
            mates = [b for j, b in enumerate(best) if y[j] == y[i] and j != i]
            rivals = torch.stack([b for j, b in enumerate(best) if y[j] != y[i]])
            contrast.append(sum(mates) / max(len(mates), 1) - (10 * rivals).exp().mean().log() / 10)
        a = (5 * (own @ own.T - 1) * (options.adjacency == "cosine")).exp()
        root = torch.diag(a.sum(1) ** -0.5)
        a, s = root @ root @ a if options.norm == "rw" else root @ a @ root, torch.stack(contrast)
        for _ in range(options.steps):
            s = (s + a @ s) / 2 if options.residual else a @ s
        weights.append((35 * s).softmax(0))
    return weights


def patch_match(query, units, y, inverse, options):
    weights, scores = patch_weights(units, y, options), []
    for c in sorted(set(y)):
        mean = sum(w @ u for w, u, label in zip(weights, units, y, strict=True) if label == c)
        cosines = cosine_similarity(query, inverse @ mean).sort(descending=True).values
        scores.append(cosines[: options.top_l or max(1, round(len(query) / 5))].mean())
    return torch.stack(scores)


def centre(patches):
    if (side := isqrt(len(patches))) ** 2 != len(patches):
        return patches.mean(0)
    places = (torch.cartesian_prod(*[torch.arange(side).double()] * 2) + 0.5) / side
    return (-(places - 0.5).square().sum(1) / 0.08).softmax(0) @ patches


def class_means(x, y):
    return torch.stack([x[torch.tensor(y) == c].mean(0) for c in sorted(set(y))])


def margin(rows, labels):
    centred = torch.stack([row - row.mean() for row in rows])
    return centred[range(len(rows)), labels].mean() / centred.square().mean().sqrt()


def equations(method, support, y, queries, text):
    """docs/patsiml.md, an image at a time. A global token is its image's mean patch."""
    options, whiten, mean = method.options, method.patch_graph.whiten, torch.cat(support).mean(0)
    units, pooled = (
        [normalize(x - mean) for x in support],
        torch.stack([x.mean(0) for x in support]),
    )
    flat = torch.cat(units)
    inverse = (8 * flat.T @ flat / len(flat) + 0.5 * torch.eye(8)).inverse()

    held, by_patches, by_global = [i for i, c in enumerate(y) if y.count(c) > 1], [], []
    for i in held:
        rest = [j for j in range(len(y)) if j != i]
        labels = [y[j] for j in rest]
        by_patches.append(patch_match(units[i], [units[j] for j in rest], labels, inverse, options))
        by_global.append(cosine_similarity(pooled[i], class_means(pooled[rest], labels)))
    truth = [y[i] for i in held]
    lead = margin(by_patches, truth) - margin(by_global, truth) if held else mean.new_zeros(())
    share = torch.sigmoid(lead.detach() * len(held) ** 0.5 - 1)
    classes = class_means(normalize(pooled - whiten["global"].mean), y).detach()
    between = (classes @ classes.T)[~torch.eye(len(classes)).bool()].mean()
    familiar = (1 - 2 * between).clamp(0, 1)
    assert 0 < familiar < 1

    logits = []
    for query in queries:
        score = 0
        for view, pool, weight in (("global", lambda x: x.mean(0), 1), ("centre", centre, 0.5)):
            plain = class_means(torch.stack([pool(x) for x in support]), y)
            trained = whiten[view](plain)
            if view == "global":
                weight = 1 + 2 * familiar
                trained = trained + method.interaction(trained, text, torch.arange(len(text)))
            score += weight * familiar * cosine_similarity(whiten[view](pool(query)), trained)
            score += weight * (1 - familiar) * cosine_similarity(pool(query), plain)
        matched = patch_match(query - mean, units, y, inverse, options)
        logits.append(10 * ((1 - share) * score + share * matched) / (1 + 2 * familiar))
    return torch.stack(logits)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    ("y", "options"),
    [
        ([1, 0, 2, 1, 1, 0], {}),
        ([1, 0, 2, 1, 1, 0], {"norm": "rw", "steps": 3, "residual": False, "top_l": 3}),
        ([2, 0, 1], {"adjacency": "simple", "steps": 1}),
    ],
)
def test_items_of_unequal_length_give_the_logits_of_the_equations(y, options, explicit):
    torch.manual_seed(0)
    items = [(torch.randn(n, 8).double() + 0.2).requires_grad_() for n in (9, 2, 4, 1, 5, 3, 9, 13)]
    support, queries, text = items[: len(y)], items[-3:], torch.randn(3, 5).double()
    method = create_method("patsiml", channels=8, text_channels=5, **options).double()
    for whiten in method.patch_graph.whiten.values():
        whiten.fit(torch.randn(40, 9, 8).double())
    graph = episode_graph(support, y, queries, text=text)
    logits = method(method.with_edges(graph) if explicit else graph)
    expected = equations(method, support, y, queries, text)
    assert_same_with_gradients(logits, expected, [*items, *method.interaction.lin1.parameters()])


def cluttered(shots, queries):
    """Images of 16 patches: 2 of the class, and the rest of a few kinds that all classes have."""
    torch.manual_seed(0)
    y, kinds = torch.arange(3).repeat(shots + queries), torch.randn(9, 32)
    content = torch.cat(
        [y[:, None].expand(-1, 2), torch.randint(3, 9, (len(y), 2)).repeat(1, 7)], 1
    )
    order = torch.rand(len(y), 16).argsort(1)
    x, n = kinds[content.gather(1, order)] + 0.3 * torch.randn(len(y), 16, 32), 3 * shots
    return episode_graph(x[:n], y[:n], x[n:], query_y=y[n:]), order[:n] < 2


def test_the_edges_find_the_patches_of_the_class_amid_clutter():
    graph, of_the_class = cluttered(shots=5, queries=30)
    method, without = (create_method("patsiml", channels=32, steps=steps) for steps in (2, 0))
    weights = method.patch_weights(graph).view(15, 16)
    assert_close(weights.sum(1), torch.ones(15))
    assert (weights * of_the_class).sum(1).min() > 0.95
    assert method.eval().fit(graph).facts["patch_share"] > 0.9
    right, plain = ((m(graph).argmax(1) == graph.y).float().mean() for m in (method, without))
    assert right > 0.95 and plain < 0.7


def test_patches_that_say_nothing_get_no_share():
    y, (support, query) = torch.arange(5).repeat(5), torch.randn(2, 25, 9, 32)
    pooled = torch.eye(32)[y] + 0.1 * torch.randn(25, 32)
    graph = episode_graph(support, y, query, support_global=pooled, query_global=pooled)
    assert create_method("patsiml", channels=32).eval().fit(graph).facts["patch_share"] < 0.01


def test_without_steps_no_patch_counts():
    graph, method = random_episode(), create_method("patsiml", channels=8, steps=0).double()
    before = method(graph)
    for kind in graph.patch_types:
        graph.x[graph.mask(kind)] = torch.nan
    assert method(graph).equal(before) and method.with_edges(graph).edge_index is None
    assert not method.options.needs().patches


def test_a_foreign_domain_gets_plain_prototypes_whatever_the_names():
    method = create_method("patsiml", channels=8, text_channels=5, steps=0).double()
    method.patch_graph.whiten["global"].fit(torch.randn(20, 9, 8).double() * torch.arange(8))
    graph, plain = (
        random_episode(text=torch.randn(3, 5).double()),
        create_method("protonet", channels=8),
    )
    assert not method(graph).allclose(plain(graph), atol=0.1)
    graph.x += 5
    assert_close(method(graph), plain(graph))


@pytest.mark.parametrize("kind", [EdgeType.CLASS, EdgeType.RIVAL])
def test_the_explicit_route_reads_the_listed_edges(kind):
    method = create_method("patsiml", channels=8).double()
    graph = method.with_edges(random_episode())
    image = graph.image_id[graph.mask(NodeType.SUPPORT_PATCH)]
    cut = keep_edges(graph, (graph.edge_type != kind) | (graph.image_id[graph.edge_index[1]] != 2))
    changed = ~method.patch_weights(cut).isclose(method.patch_weights(graph))
    assert changed.equal(image == 2)


def test_a_large_support_meets_its_nearest_images_on_both_routes_in_any_order(monkeypatch):
    monkeypatch.setattr("pgfsl.nn.patch_contrast.PAIRS_AT_ONCE", 100)
    method = create_method("patsiml", channels=8).double()
    x, y, order = torch.randn(45, 3, 8).double(), torch.arange(40) % 3, torch.randperm(40)
    graph = episode_graph(x[:40], y, x[40:])
    logits = method(graph)
    assert_close(method(method.with_edges(graph)), logits)
    assert_close(method(episode_graph(x[order], y[order], x[40:])), logits)

    near = cosine_similarity(x[0].mean(0), x[:40].mean(1)).argsort(descending=True)
    met = [0, *near[y[near] == 0][1:9].tolist(), *near[y[near] != 0][:20].tolist()]
    units = normalize(x[:40] - x[:40].mean((0, 1)), dim=-1)
    expected = patch_weights(list(units[met]), y[met].tolist(), method.options)[0]
    assert_close(method.patch_weights(graph)[:3], expected)
