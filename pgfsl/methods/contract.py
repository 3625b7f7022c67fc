"""What holds for every method, checked on random ragged episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.testing import assert_close
from torch_geometric.data import Batch

from pgfsl.graph import EpisodeGraph, Role, episode_graph
from pgfsl.methods.base import Method, NoEdgesError
from pgfsl.methods.feature_sets import sets_of
from pgfsl.methods.options import CONCEPTS, LAYERS, PATCHES
from pgfsl.methods.registry import create_method

CHANNELS = 16
# Each class's shots, the queries, and the unlabelled items.
SIZES = [((2, 1, 3), 5, 3), ((1, 1), 2, 0), ((2, 2, 2, 2), 7, 6)]
ALL = slice(None)


@dataclass(frozen=True)
class _Form:
    """What the graphs hold. ``patches`` is the least and the most per item."""

    channels: int
    text_channels: int | None
    patches: tuple[int, int]
    features: Mapping[str, tuple[int, ...]]
    unlabelled: bool


class _Episode:
    def __init__(self, form: _Form, shots: tuple[int, ...], queries: int, unlabelled: int) -> None:
        self.ways, self.counts = len(shots), [sum(shots), queries, unlabelled * form.unlabelled]
        others = torch.randint(self.ways, (sum(self.counts[1:]),))
        self.y = torch.cat([torch.repeat_interleave(torch.tensor(shots)), others])

        def draw(*shape: int) -> tuple[Tensor, Tensor]:
            centres = torch.randn(self.ways, *shape)
            return centres, centres[self.y] + torch.randn(len(self.y), *shape)

        centres, self.pooled = draw(form.channels)
        lengths = torch.randint(form.patches[0], form.patches[1] + 1, self.y.shape).tolist()
        self.patches = [
            x + torch.randn(n, len(x)) for x, n in zip(self.pooled, lengths, strict=True)
        ]
        self.features = {name: draw(*shape)[1] for name, shape in form.features.items()}
        self.text = None
        if width := form.text_channels:
            self.text = (centres if width == form.channels else 0) + torch.randn(self.ways, width)

    def graph(self, *chosen: Any, rename: Any = None) -> EpisodeGraph:
        """The graph of the ``chosen`` items of each role, with class ``c`` called ``rename[c]``."""
        rename = torch.arange(self.ways) if rename is None else rename
        roles = zip(
            torch.arange(len(self.y)).split(self.counts), (*chosen, ALL, ALL, ALL), strict=False
        )
        rows = [items[choice] for items, choice in roles]
        tokens: list[Any] = [self.pooled[r] for r in rows]
        pooled: list[Any] = [None] * 3
        if len(self.patches[0]):
            pooled, tokens = tokens, [[self.patches[i] for i in r] for r in rows]
        return episode_graph(
            tokens[0],
            rename[self.y[rows[0]]],
            tokens[1],
            query_y=rename[self.y[rows[1]]],
            unlabelled=tokens[2],
            support_global=pooled[0],
            query_global=pooled[1],
            unlabelled_global=pooled[2],
            text=None if self.text is None else self.text[rename.argsort()],
            features={name: [x[r] for r in rows] for name, x in self.features.items()},
        )


@dataclass(frozen=True)
class _Trial:
    method: Method
    build: Callable[[], Method]
    episodes: list[_Episode]

    def batch(self) -> EpisodeGraph:
        return Batch.from_data_list([episode.graph() for episode in self.episodes])


def _same(actual: Tensor, expected: Tensor) -> None:
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def query_labels_are_never_read(method: Method, trial: _Trial) -> None:
    graph = trial.batch()
    logits = method(graph)
    graph.y = torch.zeros_like(graph.y)
    _same(method(graph), logits)
    del graph.y
    _same(method(graph), logits)


def ragged_batch_equals_single_episodes(method: Method, trial: _Trial) -> None:
    logits = method(trial.batch()).split([episode.counts[1] for episode in trial.episodes])
    for episode, rows in zip(trial.episodes, logits, strict=True):
        assert rows[:, : episode.ways].isfinite().all(), "a present class has no finite logit"
        assert rows[:, episode.ways :].isneginf().all(), "an absent class is not -inf"
        _same(rows[:, : episode.ways], method(episode.graph()))


def order_only_permutes_the_output(method: Method, trial: _Trial) -> None:
    for episode in trial.episodes:
        logits = method(episode.graph())
        support, query, unlabelled, classes = map(torch.randperm, (*episode.counts, episode.ways))
        _same(method(episode.graph(support, ALL, unlabelled)), logits)
        _same(method(episode.graph(ALL, query)), logits[query])
        _same(method(episode.graph(rename=classes))[:, classes], logits)


def a_query_is_answered_the_same_alone(method: Method, trial: _Trial) -> None:
    for episode in () if method.transductive else trial.episodes:
        _same(method(episode.graph(ALL, slice(1))), method(episode.graph())[:1])


def the_head_gives_the_same_logits(method: Method, trial: _Trial) -> None:
    for episode in () if method.transductive or not method.has_head else trial.episodes:
        graph = episode.graph(ALL, slice(1))
        query = dict(sets_of(graph, Role.QUERY))
        if graph.num_patches.all():
            query[PATCHES] = graph.tokens(graph.patch_types[1])[None]
        _same(method.fit(episode.graph(ALL, slice(0)))(query), method(graph))


def the_graph_is_left_as_it_was(method: Method, trial: _Trial) -> None:
    graph = trial.batch()
    before = graph.clone()
    method(graph)
    method.loss(graph)
    assert_close(graph.to_dict(), before.to_dict(), rtol=0, atol=0)


def saved_weights_give_the_same_logits(method: Method, trial: _Trial) -> None:
    graph, fresh = trial.batch(), trial.build()
    fresh.load_state_dict(load(save({k: v.clone() for k, v in method.state_dict().items()})))
    _same(fresh(graph), method(graph))


def explicit_edges_equal_the_fused_route(method: Method, trial: _Trial) -> None:
    graph = trial.batch()
    try:
        listed = method.with_edges(graph)
    except NoEdgesError:
        return
    _same(method(listed), method(graph))
    _same(method.loss(listed), method.loss(graph))


RULES = [
    query_labels_are_never_read,
    ragged_batch_equals_single_episodes,
    order_only_permutes_the_output,
    a_query_is_answered_the_same_alone,
    the_head_gives_the_same_logits,
    the_graph_is_left_as_it_was,
    saved_weights_give_the_same_logits,
    explicit_edges_equal_the_fused_route,
]


def check_method(name: str, **options: Any) -> None:
    """Holds a registered method to the contract, with its parameters perturbed.

    The episodes differ in their ways, shots, queries, unlabelled items and tokens per item.

    Args:
        name: The method's name.
        **options: Its options.

    Raises:
        AssertionError: Names the first rule that the method breaks.
    """
    with torch.random.fork_rng(devices=[]):
        needs = create_method(
            name, channels=CHANNELS, text_channels=CHANNELS, **options
        ).options.needs()
    features: dict[str, tuple[int, ...]] = dict.fromkeys(needs.backbones, (8,))
    if needs.concepts:
        features[CONCEPTS] = (8,)
    if needs.layers:
        features[LAYERS] = 4, CHANNELS
    text, patches = (
        CHANNELS if needs.text else None,
        (2, 5) if needs.patches or needs.grid else (0, 0),
    )
    _check(name, options, _Form(CHANNELS, text, patches, features, unlabelled=True))


def check_like(name: str, options: Mapping[str, Any], graph: EpisodeGraph) -> None:
    """As `check_method`, on random episodes with the widths and the kinds of items of ``graph``."""
    form = _Form(
        graph.x.size(1),
        graph.text.size(1) if "text" in graph else None,
        (int(graph.patch_counts.min()), int(graph.patch_counts.max())),
        {key: graph[f"x_{key}"].shape[1:] for key in graph.feature_names},
        bool(graph.num_unlabelled.any()),
    )
    _check(name, options, form)


@torch.no_grad()
def _check(name: str, options: Mapping[str, Any], form: _Form) -> None:
    def build() -> Method:
        widths = {"channels": form.channels, "text_channels": form.text_channels or form.channels}
        return create_method(name, **widths, **options).eval()

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        method = build()
        for parameter in method.parameters():  # so that no layer hides behind a zero gain
            fan_in = parameter.size(-1) if parameter.dim() > 1 else 1
            parameter.add_(torch.randn_like(parameter) * min(0.1, 0.4 / fan_in**0.5))
        if method.prepares:
            classes = [_Episode(form, (30,), 0, 0).graph() for _ in range(3)]
            method.prepare(lambda: classes)
        trial = _Trial(method, build, [_Episode(form, *sizes) for sizes in SIZES])
        for rule in RULES:
            try:
                rule(method, trial)
            except Exception as error:
                words = rule.__name__.replace("_", " ")
                raise AssertionError(f"{name} breaks the rule that {words}: {error}") from error
