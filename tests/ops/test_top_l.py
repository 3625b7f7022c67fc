from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_with_gradients

from pgfsl.ops import onednn, top_l


def dense(query, support, count):
    similarity = torch.einsum("erd,ecsd->ercs", query, support)
    return similarity.topk(min(count, support.size(2))).values.sum(-1)


@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 4), st.integers(1, 300)),
    count=st.sampled_from([1, 2, 9, 60, 400]),
    tile=st.sampled_from([64, 4096, 1 << 19]),
)
def test_sums_and_gradients_equal_topk_whatever_the_tile(shape, count, tile):
    episodes, rows, classes, size = shape
    query = torch.randn(episodes, rows, 5, dtype=torch.float64, requires_grad=True)
    support = torch.randn(episodes, classes, size, 5, dtype=torch.float64, requires_grad=True)
    expected = dense(query, support, count)
    with patch.object(top_l, "CPU_TILE", tile), patch.object(onednn, "MIN_FLOPS", 2000):
        with torch.no_grad():
            for dtype in (torch.float32, torch.float64):
                out = top_l.top_l_sum(query.to(dtype), support.to(dtype), count)
                torch.testing.assert_close(out, expected.to(dtype), atol=1e-3, rtol=1e-4)
        out = top_l.top_l_sum(query, support, count)
        assert_same_with_gradients(out, expected, [query, support])


@given(st.integers(65, 700), st.sampled_from([1, 3]))
def test_many_rows_are_each_matched_once(rows, count):
    query, support = torch.randn(1, rows, 4), torch.randn(1, 2, 25, 4)
    with patch.object(top_l, "CPU_TILE", 4096):
        out = top_l.top_l_sum(query, support, count)
    torch.testing.assert_close(out, dense(query, support, count))


@given(st.sampled_from([1, 9]), st.booleans())
def test_products_in_bf16_are_near_and_their_sums_are_fp32(count, grad):
    query, support = torch.randn(2, 900, 64, requires_grad=grad), torch.randn(2, 3, 100, 64)
    out, expected = (
        top_l.top_l_sum(query, support, count, torch.bfloat16),
        dense(query, support, count),
    )
    torch.testing.assert_close(out, expected, atol=0, rtol=0.02)
    assert not out.equal(expected)


@given(st.sampled_from([1, 3, 40]), st.sampled_from([torch.float32, torch.float64]))
def test_tied_patches_are_counted_exactly_l_times(count, dtype):
    """Flat backgrounds give equal patches."""
    query = torch.randn(1, 6, 4, dtype=dtype, requires_grad=True)
    support = torch.randn(1, 2, 2, 4, dtype=dtype).repeat(1, 1, 50, 1).requires_grad_()
    out, expected = top_l.top_l_sum(query, support, count), dense(query, support, count)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(x.sum(), [query, support]) for x in (out, expected))
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(ours[1].sum(2), theirs[1].sum(2), atol=1e-3, rtol=1e-4)
