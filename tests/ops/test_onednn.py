import pytest
import torch
from torch.nn.functional import linear

from pgfsl.ops import onednn


@pytest.fixture(autouse=True)
def with_avx2_too(monkeypatch):
    monkeypatch.setattr(onednn, "CAPABILITIES", ("AVX2", "AVX512"))
    monkeypatch.setattr(onednn, "_dtypes", onednn._dtypes.__wrapped__)


@pytest.mark.parametrize("rows", [(7,), (2, 5)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_equals_torchs_with_two_orders_of_gradients(rows, has_bias, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_FLOPS", 1)
    x, wide, bias = (torch.randn(s, requires_grad=True) for s in ((*rows, 6), (4, 9), (4,)))
    results = []
    for function in (onednn.linear, linear):
        out = function(x, wide[:, :6], bias if has_bias else None).sigmoid_()
        first = torch.autograd.grad(
            out.sum(), [x, wide, bias], create_graph=True, allow_unused=True
        )
        results.append([out, first, torch.autograd.grad(first[0].square().sum(), wide)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_plain_pytorch_runs_where_torch_lacks_the_private_names(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    model, x = onednn.Linear(512, 512), torch.randn(256, 512)
    with torch.no_grad():
        assert model(x).equal(linear(x, model.weight, model.bias))
    assert not onednn.has_native_bf16()
