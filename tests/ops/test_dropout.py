import pytest
import torch

from pgfsl.ops.dropout import Dropout


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.9, 1])
def test_each_element_is_dropped_at_the_rate_and_the_rest_scaled_up(p):
    torch.manual_seed(0)
    x = torch.ones(20_001, 4, requires_grad=True)  # the columns take each part of a random number
    out = Dropout(p)(x)
    assert (out == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.015)
    assert (out[:, :2] == 0).all(1).float().mean().item() == pytest.approx(p**2, abs=0.015)
    assert out[out != 0].mul(1 - p).sub(1).abs().le(1e-3).all()
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert torch.equal(Dropout(p).eval()(x), x)


def test_in_place_it_gives_the_same_values_and_gradients():
    x, results = torch.randn(50, 4, requires_grad=True), []
    for inplace in (False, True):
        torch.manual_seed(0)
        out = Dropout(0.5, inplace)(given := 2 * x)
        assert (out is given) == inplace
        results.append((out, torch.autograd.grad(out.sum(), x)))
    torch.testing.assert_close(*results)
