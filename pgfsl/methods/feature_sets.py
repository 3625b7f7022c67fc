"""Between feature sets by name, as extractors and heads have them, and episode graphs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgfsl.graph import EpisodeGraph, NodeType, Role, episode_graph
from pgfsl.graph.schema import PATCH_TYPES
from pgfsl.methods.heads import Sets
from pgfsl.methods.options import COUNTS, GLOBAL, PATCHES
from pgfsl.nn import by_episode
from pgfsl.ops.transfers import select, upload

Tables = Mapping[str, Any]  # feature sets as tensors, or as arrays on disk that give rows by index
ROWS_AT_ONCE = 1 << 14


def graph_of(
    support: Sets,
    y: Tensor,
    text: Tensor | None = None,
    query: Sets | None = None,
    unlabelled: Sets | None = None,
) -> EpisodeGraph:
    """Builds an episode from the feature sets that its roles all have."""
    roles = support, query, unlabelled
    names = [name for name in support if all(not role or name in role for role in roles)]
    dtype = support[GLOBAL].dtype
    sets: Any = {name: [role[name].to(dtype) if role else None for role in roles] for name in names}
    pooled, patches = sets.pop(GLOBAL), sets.pop(PATCHES, None)
    nodes, given = (pooled, [None] * 3) if patches is None else (patches, pooled)
    return episode_graph(
        nodes[0],
        y,
        nodes[1],
        unlabelled=nodes[2],
        support_global=given[0],
        query_global=given[1],
        unlabelled_global=given[2],
        text=text,
        features=sets,
    )


def sets_of(graph: EpisodeGraph, role: Role | None = None) -> Sets:
    """Returns the global tokens and the named feature sets of one role, or of all images."""
    named = {name: graph.image_features(name, role) for name in graph.feature_names}
    return {GLOBAL: graph.image_features(None, role), **named}


def patch_counts(graph: EpisodeGraph, role: Role) -> Tensor:
    """Returns the patches of each image of one role. Without any, its global token stands in."""
    host = graph.host
    counts = host.patch_counts[host.image_role == role].clamp(min=1)
    return upload(counts, graph.patch_counts.device)


def patch_sets(graph: EpisodeGraph, role: Role | None = None) -> Sets:
    """Returns the padded patches of one role's images, or of all, and how many each has."""
    if graph.patch_types[0] != NodeType.SUPPORT_PATCH:
        return {}
    if role is None:
        support, query, unlabelled = map(graph.mask, PATCH_TYPES)
        tokens, counts = select(graph.x, support | query | unlabelled), graph.patch_counts
    else:
        tokens, counts = graph.tokens(PATCH_TYPES[role]), patch_counts(graph, role)
    return {PATCHES: by_episode(tokens, counts)[0], COUNTS: counts} if len(counts) else {}


def padded(sets: Sets, counts: Tensor) -> Sets:
    """Pads each set to ``[episodes, most images, ...]``."""
    return {name: by_episode(x, counts)[0] for name, x in sets.items()}


def take(tables: Tables, rows: Tensor, device: torch.device) -> Sets:
    """Reads some rows of each set."""
    index = rows.cpu().numpy()
    return {name: torch.as_tensor(x[index]).to(device) for name, x in tables.items()}


def count(tables: Tables | None) -> int:
    """Returns the number of images."""
    return tables[GLOBAL].shape[0] if tables else 0


def deal(tables: Tables, parts: int) -> list[Tensor]:
    """Deals the images into about equal parts, whatever their order.

    They are sorted along a fixed direction and dealt in turn, so each part is a fair sample.
    Images with the same global token go to the same part.
    """
    rows, pooled = torch.arange(count(tables)), tables[GLOBAL]
    if parts == 1:
        return [rows]
    keys = torch.cat(
        [sort_keys(torch.as_tensor(pooled[r.numpy()])) for r in rows.split(ROWS_AT_ONCE)]
    )
    part = keys.unique(return_inverse=True)[1] % parts
    return list(part.argsort(stable=True).split(part.bincount(minlength=parts).tolist()))


def sort_keys(x: Tensor) -> Tensor:
    """Returns each row's position along a fixed random direction, on the CPU."""
    direction = torch.from_numpy(np.random.RandomState(0).normal(size=x.size(1)))
    return (x.cpu().double() * direction).sum(1)
