from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pgfsl.ops import selection
from pgfsl.ops.selection import topk_indices, topk_values


@settings(max_examples=150)
@given(
    st.sampled_from([25, 125, 196, 257, 392, 980, 1960, 9800]) | st.integers(1, 1200),
    st.sampled_from([1, 2, 3, 9, 25, 196]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.booleans(),
    st.booleans(),
)
def test_both_equal_topk(length, count, dtype, tied, merge):
    x, count = torch.randn(2, 3, length), min(count, length)
    x = (x.round() if tied else x).to(dtype)
    with patch.object(selection, "MERGE_SORTED", merge):
        places, values = topk_indices(x, count), topk_values(x.clone(), count)
    assert (places.sort().values.diff() > 0).all()
    for found in (x.gather(-1, places), values):
        assert found.sort(descending=True).values.to(dtype).equal(x.topk(count).values)


def test_infinities_zeros_and_neighbouring_floats_keep_their_indices():
    below_one = 1 - torch.finfo().eps / 2
    x = torch.tensor([-torch.inf, 1, 0, torch.inf, below_one, -0.0, -torch.inf, -1e-30])
    torch.set_flush_denormal(True)
    try:
        found = [set(topk_indices(x, count).tolist()) for count in (2, 5, 8)]
    finally:
        torch.set_flush_denormal(False)
    assert found == [{1, 3}, {1, 2, 3, 4, 5}, set(range(8))]


def test_a_nan_is_chosen_so_that_it_reaches_the_loss():
    x = torch.randn(3, 980)
    x[1, 7] = torch.nan
    for values in (x.gather(-1, topk_indices(x, 196)), topk_values(x.clone(), 196)):
        assert values.sum(-1).isnan().tolist() == [False, True, False]
