"""A frozen transformer block on ONNX Runtime, with its matrix products in 8-bit integers.

Each image is a call of its own, so what it gives never depends on the other images. Nothing is
calibrated on data. Attention, norms and the residual stream stay in float32.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgfsl.ops.runtime import open_session

MIXED = 32  # channels that are rotated together, which spreads an outlier over all of them
GELU_ZERO = 38  # the byte that stands for 0 after a GELU, whose least value is -0.17
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
Affine = tuple[Tensor, Tensor]  # a weight and a bias


class BlockWeights(NamedTuple):
    """``x += scales[0] * out(attention(qkv(norms[0](x))))``, and then likewise with an MLP."""

    norms: tuple[torch.nn.LayerNorm, torch.nn.LayerNorm]
    qkv: Affine
    out: Affine
    up: Affine
    down: Affine
    scales: tuple[Tensor, Tensor]
    heads: int
    activation: Literal["Gelu", "QuickGelu"]


class Int8Block:
    """Maps one image's tokens ``[1, tokens, d]`` as the block does, but for rounding."""

    def __init__(self, weights: BlockWeights) -> None:
        graph = _Graph("x")
        qkv = graph.normed_linear("x", weights.norms[0], *weights.qkv)
        self._project = graph.compile(*graph.node("Split", qkv, outputs=3, axis=2, num_outputs=3))

        graph = _Graph("x", "q", "k", "v")
        mixed = graph("MultiHeadAttention", "q", "k", "v", num_heads=weights.heads, domain=CONTRIB)
        x = graph("Add", "x", graph.linear(mixed, *weights.out, gain=weights.scales[0]))
        hidden = graph.normed_linear(x, weights.norms[1], *weights.up)
        hidden = graph(weights.activation, hidden, domain=CONTRIB)
        change = graph.linear_by_token(hidden, *weights.down, gain=weights.scales[1])
        self._update = graph.compile(graph("Add", x, change))

    def __call__(self, x: np.ndarray, parts: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        """Updates only the tokens in ``parts``. Each part is rounded on its own scale."""
        q, k, v = self._project(x)
        return np.concatenate([self._update(x[:, p], q[:, p], k, v)[0] for p in parts], 1)


def patch_projection(conv: torch.nn.Conv2d) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a plain ``conv`` for one image, in float32. torch's rounding goes by the batch."""
    graph = _Graph("pixels")
    bias = [] if conv.bias is None else [conv.bias]
    shape = {"strides": conv.stride, "pads": 2 * conv.padding}
    run = graph.compile(graph("Conv", "pixels", conv.weight, *bias, **shape))
    return lambda pixels: run(pixels)[0]


def quantize(weight: Tensor) -> Affine:
    """Returns int8 weights ``[in, out]``, and a scale for each output.

    Without VNNI, x86 adds two neighbouring products in 16 bits. So that this cannot overflow, the
    sums of neighbouring weights are kept within a byte too.
    """
    pairs = weight[:, ::2] + weight[:, 1::2]
    scale = torch.maximum(weight.abs().amax(1), pairs.abs_().amax(1)).clamp(min=1e-20) / 127
    return (weight / scale[:, None]).round_().to(torch.int8).T, scale


class _Graph:
    """Builds an ONNX model. Values go by name, and any other input becomes a constant."""

    def __init__(self, *inputs: str) -> None:
        self.inputs = inputs
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.node(operator, *inputs, **attributes)[0]

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[str]:
        from onnx.helper import make_node

        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        results = [f"value {len(self.nodes)}.{i}" for i in range(outputs)]
        self.nodes.append(make_node(operator, names, results, **attributes))
        return results

    def linear(self, x: str, weight: Tensor, bias: Tensor, gain: Tensor | float = 1.0) -> str:
        """``gain * (x @ weight.T + bias)``, with ``x`` rounded on one scale."""
        rounded, scale = quantize(weight)
        inputs = x, rounded, gain * scale, "", gain * bias
        return self("DynamicQuantizeMatMul", *inputs, domain=CONTRIB)

    def linear_by_token(self, x: str, weight: Tensor, bias: Tensor, gain: Tensor) -> str:
        """The same after a GELU, with a scale for each token, since a few tokens are huge."""
        top = self("Max", self("ReduceMax", x, [2]), np.float32(1))
        step = self("Div", top, np.float32(255 - GELU_ZERO))
        steps, zero = self("Reshape", step, [-1]), np.uint8(GELU_ZERO)
        x = self("QuantizeLinear", x, steps, self("Expand", zero, self("Shape", steps)), axis=1)
        rounded, scale = quantize(weight)
        inputs = x, rounded, np.float32(1), gain * scale, zero
        y = self("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
        return self("Add", self("Mul", y, step), gain * bias)

    def normed_linear(self, x: str, norm: torch.nn.LayerNorm, weight: Tensor, bias: Tensor) -> str:
        """``linear(norm(x))``, in a basis where neither side has outlying channels.

        The two sides share each channel's size (SmoothQuant, Xiao et al. 2023), and are then
        rotated by a Hadamard matrix (QuaRot, Ashkboos et al. 2024).
        """
        sizes = weight.square().sum(0).sqrt() * norm.weight.abs()
        share = (sizes + 0.1 * sizes.mean()).clamp(min=1e-20).sqrt()
        x = self("LayerNormalization", x, share, epsilon=norm.eps)
        rotation = _hadamard(MIXED)
        x = self("MatMul", self("Reshape", x, [-1, MIXED]), rotation)
        rotated = ((weight * (norm.weight / share)).view(-1, MIXED) @ rotation).view_as(weight)
        x = self("Reshape", x, [1, -1, weight.size(1)])
        return self.linear(x, rotated, bias + weight @ norm.bias)

    def compile(self, *outputs: str) -> Callable[..., list[np.ndarray]]:
        """Returns a function from the inputs to ``outputs``, which runs on the caller's thread."""
        from onnx import TensorProto, helper

        def declared(names: tuple[str, ...]) -> list[Any]:
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

        ends = declared(names := self.inputs), declared(outputs)
        graph = helper.make_graph(self.nodes, "block", *ends, self.constants)
        versions = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=10)
        session = open_session(model.SerializeToString(), threads=1)
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    def _constant(self, value: Any) -> str:
        from onnx.numpy_helper import from_array

        array = (
            value.detach().contiguous().numpy() if isinstance(value, Tensor) else np.array(value)
        )
        self.constants.append(from_array(array, f"constant {len(self.constants)}"))
        return self.constants[-1].name


def _hadamard(size: int) -> Tensor:
    """The orthogonal matrix of ``±1 / √size``, for a power of two."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [pair] * (size.bit_length() - 1)) / size**0.5
