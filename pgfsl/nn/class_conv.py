"""Graph convolution within class subgraphs."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from pgfsl.graph import Cliques
from pgfsl.graph.edges import edge_chunks
from pgfsl.ops.onednn import Linear


class NormalizedCliques:
    """Cliques with the normalised adjacency of their weights ``1 + cos``, for many steps.

    Args:
        cliques: They must have features.
        powers: Of the degrees, left and right of the adjacency.

    Attributes:
        factors: By the size of the cliques, one or two matrices whose product is the adjacency.
    """

    def __init__(self, cliques: Cliques, powers: tuple[float, float]) -> None:
        assert cliques.x is not None
        self.cliques, self.powers = cliques, powers
        self.factors = {x.size(1): self._factors(x) for x in cliques.split(cliques.x)}

    def _factors(self, x: Tensor) -> list[Tensor]:
        unit = normalize(x, dim=-1)
        if x.size(1) <= x.size(2):
            adjacency = (unit @ unit.mT).add_(1)
            left, right = map(adjacency.sum(2, keepdim=True).pow, self.powers)
            return [left * adjacency * right.mT]
        u = pad(unit, (0, 1), value=1)  # the adjacency is u uᵀ, and larger than u
        left, right = map((u.sum(1, keepdim=True) @ u.mT).mT.pow, self.powers)
        return [u * left, (u * right).mT]


class ClassConv(MessagePassing):
    r"""One step of PatSiML's GCN before its ReLU (Sec. 3.3.1): :math:`\hat{A} X W`.

    With ``norm="sym"``, :math:`\hat{A} = D^{-1/2} A D^{-1/2}` and this is ``GCNConv`` without a
    bias or added self-loops; with ``"rw"``, :math:`\hat{A} = D^{-1} A`.

    Args:
        channels: The width of the input and of the output.
        norm: ``"sym"`` or ``"rw"``.

    Shapes:
        ``x`` is ``[nodes, channels]``, and so is the output. ``edges`` is an ``edge_index`` with
        an optional ``edge_weight``, or `pgfsl.graph.Cliques` for the fused route.

    Example:
        >>> ClassConv(8)(torch.randn(5, 8), Cliques(torch.tensor([0, 0, 1, 1, 1]))).shape
        torch.Size([5, 8])
    """

    def __init__(self, channels: int, *, norm: Literal["sym", "rw"] = "sym") -> None:
        super().__init__(aggr="add")
        self.norm = norm
        self.powers = {"sym": (-0.5, -0.5), "rw": (-1.0, 0.0)}[norm]  # of D, left and right of A
        self.lin = Linear(channels, channels, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.lin.weight)

    def forward(
        self,
        x: Tensor,
        edges: Tensor | Cliques | NormalizedCliques,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        edges = self.normalized(edges)
        if isinstance(edges, NormalizedCliques):
            return edges.cliques.map(lambda x: self._fused(x, *edges.factors[x.size(1)]), x)
        if isinstance(edges, Cliques):  # equal weights make either norm the clique's mean
            return edges.map(lambda x: self.lin(x.mean(1, keepdim=True)).expand_as(x), x)
        return self._explicit(self.lin(x), edges, edge_weight)

    def normalized(
        self, edges: Tensor | Cliques | NormalizedCliques
    ) -> Tensor | Cliques | NormalizedCliques:
        """Does the work that all steps of this ``norm`` on the same edges share.

        Args:
            edges: As the layer takes them.

        Returns:
            What to give the layers in their place.
        """
        if isinstance(edges, Cliques) and edges.x is not None:
            return NormalizedCliques(edges, self.powers)
        return edges

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        return weight[:, None] * x_j

    def __repr__(self) -> str:
        return f"ClassConv({self.lin.in_features}, norm={self.norm!r})"

    def _explicit(self, x: Tensor, edge_index: Tensor, weight: Tensor | None) -> Tensor:
        weight = x.new_ones(edge_index.size(1)) if weight is None else weight
        degree = scatter(weight, edge_index[1], 0, len(x), "sum")[:, None]
        degree = torch.where(degree > 0, degree, 1)  # nothing reaches such a node anyway
        x = x * degree.pow(self.powers[1])
        chunks = list(edge_chunks(edge_index, x.size(1)))
        if self.explain or len(chunks) == 1:
            out = self.propagate(edge_index, x=x, weight=weight)
        else:  # the same sum, without a message for every edge in memory at once
            out = sum(
                checkpoint(
                    self.propagate, edge_index[:, c], x=x, weight=weight[c], use_reentrant=False
                )
                for c in chunks
            )
        return out * degree.pow(self.powers[0])

    def _fused(self, x: Tensor, left: Tensor, right: Tensor | None = None) -> Tensor:
        return self.lin(left @ x) if right is None else left @ self.lin(right @ x)
