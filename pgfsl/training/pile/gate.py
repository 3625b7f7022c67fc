"""Fitting the gate that weighs fusion's sources."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from torch.optim import Optimizer

from pgfsl.methods.class_patches import Support
from pgfsl.methods.fusion_readings import PatchReadings, read_patches
from pgfsl.methods.fusion_ridge import solve
from pgfsl.methods.heads import PatchHead, Sets
from pgfsl.methods.options import GLOBAL, LAYERS, PATCHES
from pgfsl.nn.source_gate import SourceGate
from pgfsl.training.objective import Means, Objective
from pgfsl.training.pile.sampling import Encoded, log_uniform, regrouped
from pgfsl.training.processes import Processes

GROUP_SIZE, GROUPS_PER_UPDATE = 6, 3
MAX_WAYS, MAX_SUPPORT, QUERIES = 30, 64, 60
SHOTS = 1, 1, 1, 1, 2, 2, 3, 4, 5, 8
MOSAIC_SHARE = 0.3  # of the episodes
HARM, PENALTY = (
    1.0,
    0.002,
)  # weights of a loss above the fixed weights', and of the parameters' norm


@dataclass(frozen=True)
class Group:
    """Episodes of one dataset with the same shots, and all that does not depend on the gate.

    Attributes:
        support: Rows of ``sets``, ``[episodes, images]``, like ``query``.
        patch_scores: Of the queries, ``[episodes, queries, ways]``.
    """

    sets: Sets
    support: Tensor
    y: Tensor
    query: Tensor
    query_y: Tensor
    text: Tensor | None
    cues: bool
    patches: tuple[PatchHead, PatchReadings] | None
    patch_scores: Tensor | None

    def loss(self, gate: SourceGate | None) -> Tensor:
        """The queries' mean cross-entropy; without a gate, that of the fixed weights."""
        support, query = (
            {k: x[r] for k, x in self.sets.items()} for r in (self.support, self.query)
        )
        labels = one_hot(self.y).float().expand(len(self.support), -1, -1)
        found = self.patches if gate else None
        head = solve(support, labels, self.text, gate, found, cues=self.cues)
        patches, head.patches = head.patches, None
        logits = head(query)
        if patches and self.patch_scores is not None:
            logits = logits + patches.gain[:, None, None] * self.patch_scores
        return cross_entropy(logits.mT, self.query_y.expand(len(logits), -1))


@torch.no_grad()
def draw_group(data: Encoded, rng: Generator) -> Group:
    """Draws the ways and shots, and which of the names, patches and encoders there are."""
    data = regrouped(data, rng)
    members = [np.flatnonzero(data.labels == c) for c in range(data.labels.max() + 1)]
    ways, size = log_uniform(2, min(len(members), MAX_WAYS), rng), min(map(len, members))
    shots = rng.integers(1, 6, ways) if rng.random() < 0.15 else np.full(ways, rng.choice(SHOTS))
    shots = shots.clip(max=min(size // 2, MAX_SUPPORT // ways))
    queries = min(max(2, QUERIES // ways), size - shots.max())
    classes = np.stack([rng.permutation(len(members))[:ways] for _ in range(GROUP_SIZE)])
    rows = np.array([[rng.permutation(members[c])[:size] for c in own] for own in classes])
    support = torch.from_numpy(rows[:, np.arange(size) < shots[:, None]])
    query = torch.from_numpy(rows[..., -queries:]).flatten(1)
    y, query_y = (torch.arange(ways).repeat_interleave(n) for n in (torch.tensor(shots), queries))

    sets, patches, scores = dict(data.sets), None, None
    if (grid := sets.pop(PATCHES, None)) is not None and rng.random() < 0.9:
        counts = torch.full_like(y, grid.size(1))
        patches = read_patches(
            Support(grid[own].flatten(0, 1).float(), counts, sets[GLOBAL][own], y)
            for own in support
        )
        scores = patches[0].logits({PATCHES: grid[query]})
    text = data.text[classes] if data.text is not None and rng.random() < 0.5 else None
    if rng.random() < 0.1:
        sets, text = {name: sets[name] for name in (GLOBAL, LAYERS) if name in sets}, None
    return Group(sets, support, y, query, query_y, text, rng.random() < 0.85, patches, scores)


class GateObjective(Objective):
    """The cross-entropy with the gate, as a share of that with fixed weights."""

    def __init__(
        self, datasets: list[Encoded], mosaics: list[Encoded], steps: int, seed: int
    ) -> None:
        super().__init__(steps)
        self.gate, self.rng = SourceGate(), np.random.default_rng(seed)
        self.groups: list[tuple[Group, float]] = []
        for _ in range(steps):  # finding patches costs most, so each group serves several updates
            among = mosaics if mosaics and self.rng.random() < MOSAIC_SHARE else datasets
            group = draw_group(among[self.rng.integers(len(among))], self.rng)
            self.groups.append((group, float(group.loss(None))))

    def batches(self, epoch: int) -> Iterator[np.ndarray]:
        yield from self.rng.integers(len(self.groups), size=(len(self.groups), GROUPS_PER_UPDATE))

    def split(self, batch: np.ndarray, processes: Processes) -> list[tuple[int, float]]:
        return [(int(i), 1 / len(batch)) for i in processes.share(batch)]

    def forward(self, batch: int, epoch: int) -> Means:
        group, fixed = self.groups[batch]
        loss = group.loss(self.gate)
        views = self.gate.by_kind.square().sum() + self.gate.by_view.square().sum()
        size = self.gate.terms.square().sum() + views / 10  # a small share has far to rise
        return {"loss": (loss + HARM * (loss - fixed).relu()) / (fixed + 0.15) + PENALTY * size}

    def before_update(self, optimizer: Optimizer, step: int) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters(), 2.0)
