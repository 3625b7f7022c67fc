from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_with_gradients
from torch.testing import assert_close
from torch_geometric.utils import scatter

from pgfsl.ops import neighbours


@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 9), st.sampled_from([500, 1 << 22]))
def test_nearest_neighbours_equal_topk(groups, rows, k, tile):
    x, k = torch.randn(groups, rows, 4).double(), min(k, rows)
    bias = (
        torch.randn(groups, rows).double().masked_fill(torch.rand(groups, rows) < 0.2, -torch.inf)
    )
    dense = x @ x.mT + bias[:, None] + (1 - torch.eye(rows)).log()
    with patch.object(neighbours, "TILE", tile):
        scores, indices = neighbours.nearest_neighbours(x, k, bias)
    assert_close(scores, dense.topk(k).values)
    assert_close(scores, dense.gather(2, indices))


@given(st.integers(1, 6), st.integers(0, 20))
def test_weighted_sum_equals_scatter(nodes, edges):
    x, weight = (torch.randn(s).double().requires_grad_() for s in ((nodes, 3), (edges,)))
    edge_index = torch.randint(nodes, (2, edges))
    expected = scatter(weight[:, None] * x[edge_index[0]], edge_index[1], dim_size=nodes)
    out = neighbours.weighted_sum(x, edge_index, weight)
    assert_same_with_gradients(out, expected, [x, weight])


@given(st.sampled_from([(), (2,)]), st.integers(2, 60), st.integers(1, 9), st.booleans())
def test_gram_equals_the_whole_product_and_gives_the_same_neighbours(groups, rows, k, transposed):
    x = torch.randn(*groups, 5, rows).mT if transposed else torch.randn(*groups, rows, 5)
    with patch.object(neighbours, "MIN_STRIP_ROWS", 2):
        products = neighbours.gram(x)
    k = min(k, rows - 1)
    found = neighbours.nearest_in_gram(products.view(-1, rows, rows), k)
    assert_close(found, neighbours.nearest_neighbours(x.reshape(-1, rows, 5), k))
    assert_close(products, x @ x.mT)
