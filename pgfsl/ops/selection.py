"""The L largest of each row. On a CPU, NumPy's vectorised selection is several times torch's."""

from math import isqrt

import torch
from torch import Tensor

MAX_SORTED_LENGTH = 256  # NumPy selects from a row this short by a sorting network
MERGE_SORTED = torch.backends.cpu.get_cpu_capability() == "AVX512"  # Zen 4 partitions slowly
MIN_GROUP = 4  # members, from which selecting among groups first halves the work
SPARE_BITS = 29  # that are zero at the end of a float32 which is widened to a float64


def topk_values(x: Tensor, count: int) -> Tensor:
    """Equals ``x.topk(count).values``, in any order. May reorder its input."""
    if count == 1:
        return x.amax(-1, keepdim=True)
    if not x.is_cpu:
        return x.topk(count, sorted=False).values
    if x.size(-1) > max(MAX_SORTED_LENGTH, MIN_GROUP**2 * count):
        x = x.gather(-1, _candidates(x, count))
    return _largest(_for_numpy(x), count)


def topk_indices(x: Tensor, count: int) -> Tensor:
    """Equals ``x.topk(count).indices``, in any order."""
    if not x.is_cpu or x.dtype == torch.float64:
        return x.topk(count, sorted=False).indices
    if count == 1:
        return torch.from_numpy(_for_numpy(x).numpy().argmax(-1, keepdims=True))
    if x.size(-1) <= MIN_GROUP**2 * count:
        return _indices_in_spare_bits(x, count)
    candidates = _candidates(x, count)
    return candidates.gather(-1, topk_indices(x.gather(-1, candidates), count))


def _indices_in_spare_bits(x: Tensor, count: int) -> Tensor:
    """Selects values that carry their index, which is several times faster than ``argpartition``.

    An index survives only in a finite, normal number, so NaN, infinities and 0 are replaced.
    """
    keys = x.nan_to_num(torch.finfo(x.dtype).max).double().add_(2.0**-1000)
    keys.view(torch.int64).bitwise_or_(torch.arange(x.size(-1)))
    return _largest(keys, count).view(torch.int64) & (2**SPARE_BITS - 1)


def _largest(x: Tensor, count: int) -> Tensor:
    parts = 1 << ((x.size(-1) - 1) // MAX_SORTED_LENGTH).bit_length()
    if MERGE_SORTED and not x.size(-1) % parts and x.size(-1) >= parts * count:
        return _merged(x.unflatten(-1, (parts, -1)), count)
    x.numpy().partition(-count)
    return x[..., -count:]


def _merged(parts: Tensor, count: int) -> Tensor:
    """The largest of ``[..., 2^n parts, length]``. Set one sorted list against another reversed,
    and the larger of each pair are the larger half of both.
    """
    parts.numpy().sort()
    if parts.size(-2) == 1:
        return parts[..., 0, -count:]
    first, second = parts[..., -count:].chunk(2, -2)
    parts = torch.maximum(first, second.flip(-1))
    return parts[..., 0, :] if parts.size(-2) == 1 else _merged(parts, count)


def _candidates(x: Tensor, count: int) -> Tensor:
    """Indices that include the ``count`` largest. The row is dealt into equal groups: these are
    the members of the ``count`` groups with the largest maxima, and whatever was left over.
    """
    size = isqrt(x.size(-1) // count)  # leaves the least to select from
    groups = x.size(-1) // size
    dealt = size * groups
    best = topk_indices(x[..., :dealt].unflatten(-1, (size, groups)).amax(-2), count)
    members = (best[..., None] + torch.arange(0, dealt, groups)).flatten(-2)
    return torch.cat([members, torch.arange(dealt, x.size(-1)).expand(*x.shape[:-1], -1)], -1)


def _for_numpy(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x
