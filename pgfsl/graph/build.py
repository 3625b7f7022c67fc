"""From features to episode graphs: one episode, or a whole batch in one step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import cumsum, scatter, segment

from pgfsl.errors import InputError, some
from pgfsl.graph.episode import FUSED_TYPES, EpisodeGraph, ranks
from pgfsl.graph.schema import GLOBAL_TYPES, PATCH_TYPES, UNKNOWN, NodeType, Role
from pgfsl.ops.transfers import on_host, upload

Items = Tensor | Sequence[Tensor]


def episode_graph(
    support: Items,
    support_y: Tensor,
    query: Items | None = None,
    *,
    query_y: Tensor | None = None,
    unlabelled: Items | None = None,
    support_global: Tensor | None = None,
    query_global: Tensor | None = None,
    unlabelled_global: Tensor | None = None,
    text: Tensor | None = None,
    features: Mapping[str, Sequence[Tensor]] | None = None,
) -> EpisodeGraph:
    """Builds the graph of one episode, without edges.

    NumPy arrays do for any tensor. Everything goes to the support's device.

    Args:
        support: ``[images, patches, d]``, a list of ``[tokens, d]`` of any lengths, or
            ``[images, d]`` for global tokens alone.
        support_y: Labels ``0..N-1``, in any order and with any number of shots each.
        query: Like ``support``, for any number of images.
        query_y: The queries' labels, kept as ``y`` for a loss, which skips those of -100.
        unlabelled: Like ``support``: images that have no label and need none.
        support_global: ``[images, d]``; by default an image's global token is its mean patch.
        query_global: The same for the queries.
        unlabelled_global: The same for the unlabelled images.
        text: Embeddings of the class names, ``[N, any width]``.
        features: Further feature sets, kept as ``x_<name>``. Each is ``(support, query)`` or
            ``(support, query, unlabelled)``, with a row per image.

    Returns:
        The graph. Its nodes are the patches, then the global tokens, then a prototype per class.

    Example:
        >>> support = [torch.randn(3, 8), torch.randn(5, 8)]
        >>> episode_graph(support, [0, 1], [torch.randn(2, 8)]).num_nodes
        15
    """
    counts = [0 if items is None else len(items) for items in (support, query, unlabelled)]
    support_y, query_y, ways = _labels(support_y, query_y, *counts[:2])
    tokens, patch_counts = _tokens([support, query, unlabelled])
    device, patches = tokens.device, None if patch_counts is None else tokens
    pooled = tokens if patch_counts is None else segment(tokens, cumsum(patch_counts), "mean")

    given = [support_global, query_global, unlabelled_global]
    if any(part is not None for part in given):
        if any(part is None and count for part, count in zip(given, counts, strict=True)):
            raise InputError("Give both support_global and that of each other role, or none.")
        pooled = _joined("global tokens", given, counts).to(device)
        if patches is None or pooled.shape[1:] != patches.shape[1:]:
            raise InputError("Global tokens go with [images, patches, d] features of the same d.")
    text = None if text is None else _floats(text).to(device)
    if text is not None and text.shape[:-1] != (ways,):
        raise InputError(f"text must be [{ways}, d], a row per class, not {list(text.shape)}.")

    attributes, _ = _attributes(
        pooled,
        patches,
        patch_counts,
        support_y,
        torch.tensor([ways]),
        torch.tensor([counts]),
        y=query_y,
        text=text,
        features={
            name: _joined(f"features {name!r}", parts, counts).to(device)
            for name, parts in (features or {}).items()
        },
    )
    del attributes["batch"]
    return EpisodeGraph(**attributes)


def episode_batch(
    pooled: Tensor,
    patches: Tensor | None,
    support_y: Tensor,
    *,
    num_ways: Tensor,
    num_support: Tensor,
    num_queries: Tensor,
    num_unlabelled: Tensor | None = None,
    patch_counts: Tensor | None = None,
    query_y: Tensor | None = None,
    text: Tensor | None = None,
    features: Mapping[str, Tensor] | None = None,
) -> EpisodeGraph:
    """Builds many episodes at once, equal to ``Batch.from_data_list`` of their single graphs.

    Images run episode by episode: its support, its queries, then its unlabelled images. The
    batch is on the device of ``pooled``. Labels and counts are best given on the CPU.

    Args:
        pooled: The global tokens, ``[images, d]``.
        patches: ``[images, patches, d]``, or ``[all patches, d]`` with ``patch_counts``, or None.
        support_y: Labels within each episode, ``[support images]``.
        num_ways: ``[episodes]``.
        num_support: ``[episodes]``.
        num_queries: ``[episodes]``.
        num_unlabelled: ``[episodes]``; by default none.
        patch_counts: The patches of each image, ``[images]``, where they differ.
        query_y: Labels within each episode, ``[query images]``.
        text: Embeddings of the class names, ``[classes, any width]``.
        features: Further feature sets by name, each ``[images, ...]``.

    Returns:
        The batch, without edges.
    """
    if patches is not None and patch_counts is None:
        patch_counts = num_ways.new_full((len(patches),), patches.size(1))
        patches = patches.flatten(0, 1)
    unlabelled = torch.zeros_like(num_ways) if num_unlabelled is None else num_unlabelled
    attributes, rows = _attributes(
        pooled,
        patches,
        patch_counts,
        support_y,
        num_ways,
        torch.stack([on_host(n) for n in (num_support, num_queries, unlabelled)], 1),
        y=query_y,
        text=text,
        features=features or {},
    )
    batch = Batch(_base_cls=EpisodeGraph, **attributes)
    batch.record_slices(rows)
    return batch


def _attributes(
    pooled: Tensor,
    patches: Tensor | None,
    patch_counts: Tensor | None,
    support_y: Tensor,
    num_ways: Tensor,
    role_counts: Tensor,
    *,
    y: Tensor | None,
    text: Tensor | None,
    features: Mapping[str, Tensor],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the graph's attributes, and the rows that each episode has of each."""
    device, support_y, num_ways = pooled.device, on_host(support_y), on_host(num_ways)
    (num_support, num_queries, num_unlabelled), num_images = role_counts.T, role_counts.sum(1)
    image_episode, class_episode = map(torch.repeat_interleave, (num_images, num_ways))

    # One row per image.
    role, image = torch.repeat_interleave(role_counts.flatten()) % len(Role), ranks(num_images)
    support = (role == Role.SUPPORT).nonzero().view(-1)
    label = torch.full_like(image, -1).index_copy_(0, support, support_y)
    patch_counts = torch.zeros_like(image) if patch_counts is None else on_host(patch_counts)

    # One row per class.
    class_id = torch.arange(len(class_episode))
    support_class = support_y + cumsum(num_ways)[image_episode[support]]
    members = pooled.index_select(0, upload(support, device))
    prototypes = scatter(members, upload(support_class, device), 0, len(class_id), "mean")

    # Nodes come in runs that share all but their token: an image's patches, or a single node.
    episode = torch.cat([image_episode, image_episode, class_episode])
    length = torch.ones_like(episode)
    length[: len(image)] = patch_counts
    order = episode.argsort(stable=True)
    run = order.repeat_interleave(length[order])

    def per_node(*parts: Tensor) -> Tensor:
        return torch.cat(parts).index_select(0, run)

    all_patches = scatter(patch_counts, image_episode, 0, len(num_ways))
    parts = [pooled.split(num_images.tolist()), prototypes.split(num_ways.tolist())]
    if patches is not None:
        parts.insert(0, patches.split(all_patches.tolist()))
    patch_type, global_type = role.new_tensor([PATCH_TYPES, GLOBAL_TYPES]).index_select(1, role)
    nodes = {
        "x": torch.cat([part for episode in zip(*parts, strict=True) for part in episode]),
        "node_type": per_node(
            patch_type, global_type, torch.full_like(class_id, NodeType.PROTOTYPE)
        ),
        "local_image": per_node(image, image, torch.full_like(class_id, -1)),
        "local_subgraph": per_node(label, label, ranks(num_ways)),
    }
    images = {"patch_counts": patch_counts} | {f"x_{name}": x for name, x in features.items()}
    classes = {"class_id": class_id, "left_out": torch.zeros_like(class_id).bool(), "text": text}
    episodes = {
        "num_ways": num_ways,
        "num_support": num_support.contiguous(),
        "num_queries": num_queries.contiguous(),
        "num_unlabelled": num_unlabelled.contiguous(),
        "num_patches": scatter(patch_counts, image_episode, 0, len(num_ways), "max"),
        "num_subgraphs": num_ways,
        "is_listed": num_ways.new_zeros(len(num_ways), len(FUSED_TYPES)).bool(),
    }
    groups: list[tuple[Mapping[str, Any], Tensor]] = [
        (nodes, all_patches + num_images + num_ways),
        (images, num_images),
        (classes, num_ways),
        ({"support_y": support_y}, num_support),
        ({"y": y}, num_queries),
        (episodes, torch.ones_like(num_ways)),
    ]
    given = [(k, v, rows) for group, rows in groups for k, v in group.items() if v is not None]
    attributes = {key: value for key, value, _ in given} | {"batch": episode.index_select(0, run)}
    attributes = {key: upload(value, device) for key, value in attributes.items()}
    return attributes, {key: rows for key, _, rows in given}


def _tokens(roles: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Returns all tokens ``[tokens, d]`` and each image's count, or None for global tokens."""
    blocks: list[Tensor] = []  # each [images, patches, d] or [images, d]
    for items in (items for items in roles if items is not None and len(items)):
        listed = isinstance(items, list | tuple)
        blocks += [_floats(item)[None] for item in items] if listed else [_floats(items)]
    kinds = {(block.dim(), block.size(-1)) for block in blocks}
    if len(kinds) > 1 or blocks[0].dim() not in (2, 3) or not all(map(torch.numel, blocks)):
        shapes = list(dict.fromkeys(str(list(block.shape)) for block in blocks))
        raise InputError(
            "The images must all be [tokens, d] with at least one token, or all be [d], for one d; "
            f"not {' and '.join(shapes[:3])}."
        )
    device = blocks[0].device
    tokens = torch.cat([block.flatten(0, -2).to(device) for block in blocks])
    if blocks[0].dim() == 2:
        return tokens, None
    images, patches = torch.tensor([block.shape[:2] for block in blocks], device=device).T
    return tokens, patches.repeat_interleave(images)


def _joined(name: str, parts: Sequence[Any], counts: list[int]) -> Tensor:
    """Joins one array per role, each with a row per image."""
    lengths = [0 if part is None else len(part) for part in parts]
    arrays = [_floats(part) for part, length in zip(parts, lengths, strict=True) if length]
    if [*lengths, 0, 0][:3] != counts or len({array.shape[1:] for array in arrays}) > 1:
        raise InputError(
            f"The {name} need rows of one shape for {counts[0]} support, {counts[1]} query and "
            f"{counts[2]} unlabelled images, not {some(list(array.shape) for array in arrays)}."
        )
    return torch.cat([array.to(arrays[0].device) for array in arrays])


def _floats(value: Any) -> Tensor:
    """Tensors keep their floating type; arrays and integers take torch's default one."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else value.to(torch.get_default_dtype())
    return torch.from_numpy(np.array(value)).to(torch.get_default_dtype())


def _labels(
    support_y: Any, query_y: Any, support: int, queries: int
) -> tuple[Tensor, Tensor | None, int]:
    """Returns both labels as tensors, and the number of classes."""

    def checked(name: str, value: Any, count: int, allowed: int = 0) -> Tensor:
        labels = np.array(value.tolist() if isinstance(value, Tensor) else value)
        whole = labels.shape == (count,) and (not count or labels.dtype.kind in "biu")
        if not whole or ((labels < 0) & (labels != allowed)).any():
            raise InputError(f"{name} must be {count} integer labels from 0, one per image.")
        return torch.from_numpy(labels.astype(np.int64))

    support_y = checked("support_y", support_y, support)
    present = set(support_y.tolist())
    if absent := sorted(set(range(len(present) or 1)) - present):
        raise InputError(f"support_y must hold every label 0..N-1, but lacks {some(absent)}.")
    if query_y is not None:
        query_y = checked("query_y", query_y, queries, UNKNOWN)
        if (query_y >= len(present)).any():
            raise InputError(f"query_y has the label {query_y.max()}, which no support image has.")
    return support_y, query_y, len(present)
