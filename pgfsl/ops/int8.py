"""A frozen vision transformer on ONNX Runtime, with its matrix products in 8-bit integers.

Each image is a call of its own, so what it gives never depends on the other images. Nothing is
calibrated on data. Attention, norms, the residual stream and the first block stay in float32.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain
from threading import Lock
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgfsl.ops.runtime import open_session
from pgfsl.ops.threads import run_on_cores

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


class VitWeights(NamedTuple):
    """``projection(last_norm(blocks(first_norm(offsets + [prefix zeros; stem(pixels)]))))``."""

    stem: torch.nn.Conv2d
    prefix: int
    offsets: Tensor
    first_norm: torch.nn.LayerNorm | None
    blocks: Sequence[BlockWeights]
    last_norm: torch.nn.LayerNorm | None
    projection: Tensor | None


def convert(weights: VitWeights) -> list[np.ndarray]:
    """Returns the bytes of the ONNX models that `Int8Transformer` runs."""
    graph, stem = _Graph("pixels"), weights.stem
    bias = [] if stem.bias is None else [stem.bias]
    x = graph("Conv", "pixels", stem.weight, *bias, strides=stem.stride, pads=2 * stem.padding)
    x = graph("Transpose", graph("Reshape", x, [1, stem.out_channels, -1]), perm=[0, 2, 1])
    x = graph("Add", graph("Pad", x, [0, weights.prefix, 0, 0, 0, 0]), weights.offsets)
    start = graph.serialized(graph.norm(x, weights.first_norm))

    graph = _Graph("x")
    x = graph.norm("x", weights.last_norm)
    x = x if weights.projection is None else graph("MatMul", x, weights.projection)
    # DINOv2's first block tells blank patches apart by their faint positions, which rounding
    # would drown. Left in float32, it cuts the error on line drawings thirtyfold.
    blocks = run_on_cores(lambda i: _block(weights.blocks[i], i == 0), range(len(weights.blocks)))
    return [start, *chain(*blocks), graph.serialized(x)]


class Int8Transformer:
    """Runs what `convert` gave, on the caller's thread. Its sessions open on first use."""

    def __init__(self, models: Sequence[np.ndarray]) -> None:
        self._models, self._lock = models, Lock()
        self._opened: list[Callable[..., list[np.ndarray]]] = []
        self.depth = len(models) // 2 - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._models,)  # sessions cannot be copied

    def blocks(self, pixels: np.ndarray, patches: bool) -> Iterator[list[np.ndarray]]:
        """Yields each image's tokens ``[1, tokens, d]`` after each block.

        All images pass one block before the next, so that its weights stay in the cache. Without
        ``patches``, the last block updates only the class token. That token is always rounded on
        its own scale there, so it is the same either way.
        """
        start, *stages, _ = self._stages()
        tokens = [start(one[None])[0] for one in pixels]
        for i, (project, update) in enumerate(zip(stages[::2], stages[1::2], strict=True)):
            parts = (
                [slice(None)] if i < self.depth - 1 else [slice(1), slice(1, None)][: 1 + patches]
            )
            for j, x in enumerate(tokens):
                q, k, v = project(x)
                tokens[j] = np.concatenate([update(x[:, p], q[:, p], k, v)[0] for p in parts], 1)
            yield tokens

    def finish(self, tokens: np.ndarray) -> np.ndarray:
        """Norms and projects one image's tokens after the last block."""
        return self._stages()[-1](tokens)[0]

    def _stages(self) -> list[Callable[..., list[np.ndarray]]]:
        with self._lock:
            self._opened = self._opened or [_opened(model) for model in self._models]
        return self._opened


def _opened(model: np.ndarray) -> Callable[..., list[np.ndarray]]:
    session = open_session(model.tobytes(), threads=1)
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _block(weights: BlockWeights, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Two models: from tokens to queries, keys and values, and from all four to new tokens."""
    graph = _Graph("x", exact=exact)
    qkv = graph.normed_linear("x", weights.norms[0], *weights.qkv)
    project = graph.serialized(*graph.node("Split", qkv, outputs=3, axis=2, num_outputs=3))

    graph = _Graph("x", "q", "k", "v", exact=exact)
    mixed = graph("MultiHeadAttention", "q", "k", "v", num_heads=weights.heads, domain=CONTRIB)
    x = graph("Add", "x", graph.linear(mixed, *weights.out, gain=weights.scales[0]))
    hidden = graph.normed_linear(x, weights.norms[1], *weights.up)
    hidden = graph(weights.activation, hidden, domain=CONTRIB)
    down = graph.linear if exact else graph.linear_by_token
    return project, graph.serialized(
        graph("Add", x, down(hidden, *weights.down, weights.scales[1]))
    )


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

    def __init__(self, *inputs: str, exact: bool = False) -> None:
        self.inputs, self.exact = inputs, exact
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

    def norm(self, x: str, norm: torch.nn.LayerNorm | None) -> str:
        if norm is None:
            return self("Identity", x)
        return self("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def linear(self, x: str, weight: Tensor, bias: Tensor, gain: Tensor | float = 1.0) -> str:
        """``gain * (x @ weight.T + bias)``, with ``x`` rounded on one scale."""
        if self.exact:
            return self("Add", self("MatMul", x, gain * weight.T), gain * bias)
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
        if self.exact:
            return self.linear(self.norm(x, norm), weight, bias)
        sizes = weight.square().sum(0).sqrt() * norm.weight.abs()
        share = (sizes + 0.1 * sizes.mean()).clamp(min=1e-20).sqrt()
        x = self("LayerNormalization", x, share, epsilon=norm.eps)
        rotation = _hadamard(MIXED)
        x = self("MatMul", self("Reshape", x, [-1, MIXED]), rotation)
        rotated = ((weight * (norm.weight / share)).view(-1, MIXED) @ rotation).view_as(weight)
        x = self("Reshape", x, [1, -1, weight.size(1)])
        return self.linear(x, rotated, bias + weight @ norm.bias)

    def serialized(self, *outputs: str) -> np.ndarray:
        """Returns the bytes of the model from the inputs to ``outputs``."""
        from onnx import TensorProto, helper

        def declared(names: tuple[str, ...]) -> list[Any]:
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

        ends = declared(self.inputs), declared(outputs)
        graph = helper.make_graph(self.nodes, "block", *ends, self.constants)
        versions = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=versions, ir_version=10)
        return np.frombuffer(model.SerializeToString(), np.uint8).copy()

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
