"""Self-attention and transformer layers over class subgraphs."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import OptTensor
from torch_geometric.utils import softmax

from pgfsl.errors import InputError
from pgfsl.graph import Cliques
from pgfsl.ops.dropout import Dropout
from pgfsl.ops.onednn import Linear, linear
from pgfsl.ops.transfers import on_host

MAX_DENSE_SIZE = 64  # of a clique whose whole attention matrix is held, which is faster if small


class ClassAttention(MessagePassing):
    r"""Multi-head attention of each node over its neighbours, without positions.

    On cliques it equals ``torch.nn.MultiheadAttention`` run on each, and it has that module's
    parameter names. An edge weight multiplies a neighbour's attention before normalising.

    Args:
        channels: The width of the input and of the output.
        heads: Attention heads, which share the channels.
        dropout: On the attention weights.

    Shapes:
        ``x`` is ``[nodes, channels]``; ``edges`` is an ``edge_index``, or `pgfsl.graph.Cliques`
        for the fused route. Two keywords save work and change no value: with ``origin``, node
        ``i`` has the features ``x[origin[i]]``, so copies are projected once; with ``targets``,
        one node of each clique, only their rows are computed and returned.
    """

    def __init__(self, channels: int, *, heads: int = 8, dropout: float = 0.0) -> None:
        super().__init__(aggr="add", node_dim=0)
        if channels % heads:
            raise InputError(f"{channels} channels cannot be split among {heads} attention heads.")
        self.heads, self.dropout, self.scale = heads, Dropout(dropout), (channels // heads) ** -0.5
        self.in_proj_weight = torch.nn.Parameter(torch.empty(3 * channels, channels))
        self.in_proj_bias = torch.nn.Parameter(torch.empty(3 * channels))
        self.out_proj = Linear(channels, channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.in_proj_weight)
        torch.nn.init.zeros_(self.in_proj_bias)
        self.out_proj.reset_parameters()
        torch.nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        x: Tensor,
        edges: Tensor | Cliques,
        edge_weight: Tensor | None = None,
        *,
        origin: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        if isinstance(edges, Cliques) and targets is not None:
            return self.out_proj(self._fused_at(rows(x, origin), edges, targets).flatten(1))
        qkv = linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(1, (3, self.heads, -1))
        if not isinstance(edges, Cliques):
            query, key, value = rows(qkv, origin).unbind(1)  # [nodes, heads, width]
            out = self.propagate(edges, query=query, key=key, value=value, weight=edge_weight)
        elif origin is None:
            out = edges.map(self._fused, qkv)
        else:  # gathers once, straight into the cliques' order
            out = edges.map(lambda block: self._fused(rows(qkv, block)), origin)
        return self.out_proj(rows(out, targets).flatten(1))

    def message(
        self,
        query_i: Tensor,
        key_j: Tensor,
        value_j: Tensor,
        weight: OptTensor,
        index: Tensor,
        size_i: int,
    ) -> Tensor:
        score = (query_i * key_j).sum(-1) * self.scale  # [edges, heads]
        if weight is not None:
            score = score + weight.clamp(min=1e-30).log()[:, None]
        return self.dropout(softmax(score, index, num_nodes=size_i))[..., None] * value_j

    def __repr__(self) -> str:
        settings = f"heads={self.heads}, dropout={self.dropout.p}"
        return f"ClassAttention({self.out_proj.in_features}, {settings})"

    def _fused(self, qkv: Tensor) -> Tensor:
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()  # [cliques, heads, size, width]
        if query.size(2) > MAX_DENSE_SIZE and not (self.training and self.dropout.p):
            return scaled_dot_product_attention(query, key, value).transpose(1, 2)
        attention = (query @ key.mT * self.scale).softmax(-1)
        return (self.dropout(attention) @ value).transpose(1, 2)

    def _fused_at(self, x: Tensor, cliques: Cliques, targets: Tensor) -> Tensor:
        """With one query per clique, ``W_k`` moves onto the query and ``W_v`` after the sum."""
        w_query, w_key, w_value = self.in_proj_weight.unflatten(0, (3, self.heads, -1)).unbind()
        b_query, _, b_value = self.in_proj_bias.view(3, self.heads, 1, -1).unbind()
        queries = linear(rows(x, targets), w_query.flatten(0, 1), b_query.flatten()) * self.scale
        target_of = cliques.index.new_empty(int(on_host(cliques.index).max()) + 1)
        target_of[cliques.index[targets]] = torch.arange(len(targets), device=x.device)
        order, out = [], []
        for tokens, index in zip(cliques.split(x), cliques.split(cliques.index), strict=True):
            order.append(target_of[index[:, 0]])
            query = rows(queries, order[-1]).unflatten(1, (self.heads, -1)).transpose(0, 1)
            probe = (query @ w_key).transpose(0, 1)  # [cliques, heads, channels]
            attention = self.dropout((probe @ tokens.mT).softmax(-1))
            mixed = (attention @ tokens).transpose(0, 1)
            mass = attention.sum(-1, keepdim=True).transpose(0, 1)  # 1, but for dropout
            out.append(torch.baddbmm(mass * b_value, mixed, w_value.mT).transpose(0, 1))
        return rows(torch.cat(out), torch.cat(order).argsort())


class ClassTransformerLayer(torch.nn.Module):
    """``torch.nn.TransformerEncoderLayer`` (post-norm, ReLU) on :class:`ClassAttention`.

    The two load each other's weights.

    Args:
        channels: The width of the input and of the output.
        heads: Attention heads.
        hidden_channels: The width of the feed-forward block.
        dropout: On the attention weights, the hidden channels and both branches.

    Shapes:
        Those of `ClassAttention`.
    """

    def __init__(
        self, channels: int, *, heads: int = 8, hidden_channels: int = 2048, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.self_attn = ClassAttention(channels, heads=heads, dropout=dropout)
        self.linear1 = Linear(channels, hidden_channels)
        self.linear2 = Linear(hidden_channels, channels)
        self.norm1, self.norm2 = torch.nn.LayerNorm(channels), torch.nn.LayerNorm(channels)
        self.dropout = Dropout(dropout, inplace=True)

    def forward(
        self,
        x: Tensor,
        edges: Tensor | Cliques,
        edge_weight: Tensor | None = None,
        *,
        origin: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        attended = self.self_attn(x, edges, edge_weight, origin=origin, targets=targets)
        x = self.norm1(rows(rows(x, origin), targets) + self.dropout(attended))
        hidden = self.dropout(self.linear1(x)).relu_()  # in this order, both can work in place
        return self.norm2(x + self.dropout(self.linear2(hidden)))


def rows(x: Tensor, index: Tensor | None) -> Tensor:
    """Equals ``x[index]``, whose gradient is slower; without an index, ``x``."""
    return x if index is None else x.index_select(0, index.flatten()).unflatten(0, index.shape)
