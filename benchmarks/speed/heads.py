"""The methods alone, on random tokens: 5 ways, 75 queries."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from operator import call
from statistics import geometric_mean
from typing import Any

import peers
import torch
from measure import Row, Work, best_times, row, timed, with_memory
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch_geometric.data import Batch

from pgfsl import create_method
from pgfsl.graph import episode_graph
from pgfsl.ops.onednn import has_native_bf16, linear
from pgfsl.ops.threads import run_on_cores

WAYS, QUERIES, CHANNELS = 5, 75, 384
CASES = [c for c in product((25, 49, 196), (1, 5), (1, 9, 196)) if c[2] < c[0] * c[1]]


class Case:
    """The literal PatSiML on one batch: by default, about as many episodes as a run takes."""

    def __init__(self, patches: int, shots: int, top_l: int, count: int | None = None) -> None:
        torch.manual_seed(0)
        count = count or max(1, 100 // patches)
        self.label = f"{patches} patches, {shots}-shot, L = {top_l}"
        self.method: Any = create_method(
            "patsiml", channels=CHANNELS, variant="literal", top_l=top_l
        )
        support = torch.randn(count, WAYS * shots, patches, CHANNELS)
        query, text = torch.randn(count, QUERIES, patches, CHANNELS), torch.randn(count, WAYS, 512)
        labels, y = torch.arange(WAYS).repeat_interleave(shots), torch.arange(QUERIES) % WAYS
        self.graph = Batch.from_data_list(
            [
                episode_graph(s, labels, q, query_y=y, text=t)
                for s, q, t in zip(support, query, text, strict=True)
            ]
        )
        self.dense = support.view(count, WAYS, -1, CHANNELS), query, text
        # Matching, the GCN in its cheaper form, and the two layers that read the names.
        size = shots * patches
        step = min(2 * size * CHANNELS + CHANNELS**2, size * (1.5 * size + CHANNELS)) * CHANNELS
        each = QUERIES * patches * size * CHANNELS + 2 * step + 2 * size * CHANNELS**2
        self.flops = 2 * count * WAYS * each

    def logits(self) -> torch.Tensor:
        return self.method(self.graph)

    def peer_logits(self) -> torch.Tensor:
        return peers.dense_patsiml(self.method, *self.dense)

    def gradients(self, logits: Work) -> tuple[torch.Tensor, ...]:
        loss = cross_entropy(logits(), self.graph.y)
        return torch.autograd.grad(loss, [*self.method.parameters()], materialize_grads=True)


def side_by_side(label: str, ours: Work, peer: Work) -> tuple[Row, list[float]]:
    """Checks that the answers agree, and returns the row and the two times."""
    ours()  # a first call loads code and starts threads
    answers, memory = zip(*map(with_memory, (ours, peer)), strict=True)
    assert_close(*answers, atol=1e-4, rtol=1e-4)
    times = best_times(ours, peer, seconds=1, least=2)
    return row(label, times, memory), times


def ratio(ours: Work, peer: Work) -> float:
    times = best_times(ours, peer, seconds=0.5, least=2)
    return times[1] / times[0]


def bf16_ratio(case: Case, run: Callable[[Work], Any]) -> dict[str, float]:
    """Both sides match in bf16, on a processor that multiplies it."""
    if not has_native_bf16():
        return {}
    case.method.set_precision("bf16")
    sides = case.logits, case.peer_logits
    assert_close(sides[0](), sides[1](), atol=0.05, rtol=0)
    return {"Ratio, bf16": ratio(*(partial(run, side) for side in sides))}


def two_places(ratios: dict[str, float]) -> Row:
    return {column: f"{value:.2f}" for column, value in ratios.items()}


def means(ratios: list[dict[str, float]]) -> Row:
    mean = {column: geometric_mean(own[column] for own in ratios) for column in ratios[0]}
    return {"Case": "Geometric mean"} | two_places(mean)


def batch_per_core(logits: Work) -> list[torch.Tensor]:
    return run_on_cores(lambda _: logits(), range(torch.get_num_threads()))


@torch.no_grad()
def inference() -> Iterator[Row]:
    """One call on one episode; and a batch on each core for both sides, as a run evaluates.

    The ceiling is the ratio that our multiplications alone would give, at the best rate.
    """
    rate, ratios = matmul_rate(), []
    for shape in CASES:
        one, batch = Case(*shape, count=1), Case(*shape)
        cells, (ours, peer) = side_by_side(one.label, one.logits, one.peer_logits)
        batched = ratio(*(partial(batch_per_core, f) for f in (batch.logits, batch.peer_logits)))
        ratios.append(
            {"Ratio": peer / ours, "Ceiling": peer * rate / one.flops, "Ratio, batches": batched}
            | bf16_ratio(one, call)
        )
        yield cells | two_places(ratios[-1])
    yield means(ratios)


def matmul_rate() -> float:
    """The better of MKL and oneDNN on square matrices, in operations per second."""
    a, b = torch.randn(2, 2048, 2048)
    return 2 * len(a) ** 3 / min(best_times(lambda: a @ b, lambda: linear(a, b), seconds=0))


def training() -> Iterator[Row]:
    """The loss and the gradients of one batch."""
    ratios = []
    for case in (Case(*shape) for shape in CASES if shape[0] != 49):
        works = (partial(case.gradients, logits) for logits in (case.logits, case.peer_logits))
        cells, (ours, peer) = side_by_side(case.label, *works)
        ratios.append({"Ratio": peer / ours} | bf16_ratio(case, case.gradients))
        yield cells | two_places(ratios[-1])
    yield means(ratios)


@torch.no_grad()
def gcnconv() -> Iterator[Row]:
    case = Case(196, 5, 196)
    peer = partial(peers.gcnconv_patsiml, case.method, *case.dense)
    case.logits()
    answers, memory = zip(*map(with_memory, (case.logits, peer)), strict=True)
    assert_close(*answers, atol=1e-4, rtol=1e-4)
    yield row(case.label, [*best_times(case.logits), timed(peer)], memory)


def prototypeformer() -> Iterator[Row]:
    for channels, dropout in product((512, 768), (0.0, 0.1)):
        yield _update(channels, dropout)


def _update(channels: int, dropout: float) -> Row:
    """Ten 5-shot episodes and a step of Adam."""
    torch.manual_seed(0)
    method: Any = create_method(
        "prototypeformer", channels=channels, variant="literal", dropout=dropout
    )
    layer = torch.nn.TransformerEncoderLayer(channels, 8, 2048, dropout, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    encoder.layers.load_state_dict(method.layers.state_dict())
    labels, y = torch.arange(WAYS).repeat_interleave(5), torch.arange(QUERIES) % WAYS
    support, query = torch.randn(10, WAYS * 5, channels), torch.randn(10, QUERIES, channels)
    graph = Batch.from_data_list(
        [episode_graph(s, labels, q, query_y=y) for s, q in zip(support, query, strict=True)]
    )
    dense = support.view(10, WAYS, 5, channels), query, graph.y
    losses = partial(method.loss, graph), partial(peers.prototypeformer_loss, encoder, *dense)
    method.eval(), encoder.eval()
    assert_close(losses[0](), losses[1](), atol=1e-3, rtol=1e-3)

    def updater(model: torch.nn.Module, loss: Work) -> Work:
        optimizer = torch.optim.Adam(model.train().parameters(), 1e-4, fused=True)

        def update() -> None:
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()

        return update

    works = map(updater, (method, encoder), losses)
    return side_by_side(f"d = {channels}, dropout {dropout}", *works)[0]
