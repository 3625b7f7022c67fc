"""What an episode's other items say of each item's class, in every view of their features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from pgfsl.nn.propagation import NeighbourSum
from pgfsl.ops.neighbours import SymmetricEdges, gram

RIDGE = 1.0  # on unit vectors
MAX_DENSE_ITEMS = 2304  # beyond which kernels are held as factors, in memory linear in the items
MAX_VALUES = 1 << 22  # items x views x classes, worked on at once
KINDS = 5  # of evidence


class ViewGraphs:
    """One episode's sparse and complete graphs in every view. None depends on a label.

    The sparse ones form one graph, whose node ``item * views + view`` is an item in a view. The
    complete ones are weighted by the cosine ``K`` and by ridge regression's ``K (K + I)⁻¹``.

    Args:
        views: Unit vectors, each ``[items, any width]``.
        edge_index: Between items, in both directions, ``[2, edges]``.
        edge_view: ``[edges]``.
        edge_weight: ``[edges]``.
        cosines: Of all pairs, ``[views, items, items]``, if they are at hand.
    """

    def __init__(
        self,
        views: Sequence[Tensor],
        edge_index: Tensor,
        edge_view: Tensor,
        edge_weight: Tensor,
        cosines: Tensor | None = None,
    ) -> None:
        self.items, self.views = len(views[0]), len(views)
        nodes, (source, target) = self.items * self.views, edge_index * self.views + edge_view
        self.edges = SymmetricEdges(torch.stack([source, target]), edge_weight, nodes)
        self.degree = scatter(edge_weight, target, 0, nodes)[:, None] + 0.01
        loops = edge_weight.square() / (self.degree[source] * self.degree[target])[:, 0]
        self.returns = scatter(loops, target, 0, nodes).view(self.items, -1, 1)  # of two steps

        if self.items <= MAX_DENSE_ITEMS:
            cosines = torch.stack([*map(gram, views)]) if cosines is None else cosines
            self.factors, self.dense = [], (cosines, _hats(cosines))
            diagonals = [kernel.diagonal(0, 1, 2) for kernel in self.dense]
            self.diagonal = torch.cat(diagonals).T[..., None].clamp(min=1e-6)
        else:
            self.factors = [*views, *map(_whitened, views)]
            lengths = [x.square().sum(1, keepdim=True) for x in self.factors]
            self.diagonal = torch.stack(lengths, 1).clamp(min=1e-6)

    def kernel_sums(self, x: Tensor) -> Tensor:
        """Sums over both complete graphs of every view.

        Args:
            x: ``[items, classes]``.

        Returns:
            ``[items, 2 * views, classes]``: with ``K`` for each view, then with the other kernel.
        """
        if self.factors:
            return torch.stack([factor @ (x.T @ factor).T for factor in self.factors], 1)
        # The narrow matrix goes first, which is several times faster.
        narrow = x.T.contiguous().expand(self.views, -1, -1)
        return torch.cat([narrow @ kernel for kernel in self.dense]).permute(2, 0, 1).contiguous()

    def statistics(self) -> Tensor:
        """Returns ``[items, views, 3]``: degree, chance of a walk's return, and ridge leverage."""
        degree = self.degree.view(self.items, -1, 1) / 50
        return torch.cat([degree, 10 * self.returns, 2 * self.diagonal[:, self.views :]], -1)


def _hats(cosines: Tensor) -> Tensor:
    """Returns ``K (K + I)⁻¹`` for each view, with the working memory of one."""
    hats, eye = torch.empty_like(cosines), torch.eye(cosines.size(1)).to(cosines)
    for view, kernel in enumerate(cosines):
        root = torch.linalg.cholesky(kernel.add(eye, alpha=RIDGE).T)  # LAPACK reads columns
        hats[view] = eye.sub(torch.cholesky_inverse(root).T, alpha=RIDGE)
    return hats


def _whitened(x: Tensor) -> Tensor:
    """Returns ``Z`` with ``Z Zᵀ = X (XᵀX + I)⁻¹ Xᵀ``."""
    root = torch.linalg.cholesky(gram(x.T) + RIDGE * torch.eye(x.size(1)).to(x))
    return torch.linalg.solve_triangular(root.T, x, upper=True, left=False)


class Evidence(NeighbourSum):
    """Gathers what the other items say of each item's candidate classes. It has no weights.

    In each view, for each item and class, it gives the neighbours' vote, a random walk's vote, the
    cosine with the class's soft prototype, that cosine after whitening, and ridge regression's
    prediction. The item's own vote is taken out of each, but for a walk's returns past two steps.

    Args:
        steps: The length of the random walk.

    Shapes:
        ``votes`` ``[items, classes]``, `ViewGraphs` and ``candidates`` ``[items, k]`` give
        ``[5, items, views, k]``.
    """

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(  # type: ignore[override]
        self, votes: Tensor, graphs: ViewGraphs, candidates: Tensor
    ) -> Tensor:
        width = max(1, MAX_VALUES // (graphs.items * graphs.views))
        if votes.size(1) <= width:
            return self._of_classes(votes, graphs, candidates)
        out = votes.new_zeros(KINDS, graphs.items, graphs.views, candidates.size(1))
        for i, part in enumerate(votes.split(width, 1)):
            found = self._of_classes(
                part, graphs, (candidates - i * width).clamp(0, part.size(1) - 1)
            )
            out = found.where((candidates // width == i)[:, None], out)
        return out

    def _of_classes(self, votes: Tensor, graphs: ViewGraphs, candidates: Tensor) -> Tensor:
        def step(x: Tensor) -> Tensor:
            edges = graphs.edges
            if self.explain:
                return self.propagate(edges.edge_index, x=x, weight=edges.weight) / graphs.degree
            return edges.sum(x) / graphs.degree

        def chosen(x: Tensor) -> Tensor:
            x = x.view(graphs.items, -1, votes.size(1))
            return x.gather(2, candidates[:, None].expand(-1, x.size(1), -1))

        first = step(votes.repeat_interleave(graphs.views, 0))
        walk = x = step(first) - (graphs.returns * votes[:, None]).flatten(0, 1)
        for _ in range(self.steps - 2):
            walk = walk + (x := step(x))

        sums, own = graphs.kernel_sums(votes), chosen(votes)
        squares = (sums * votes[:, None]).sum(0).T[candidates].mT  # each class's squared length
        sums, diagonal = chosen(sums), graphs.diagonal
        others = sums - diagonal * own
        squares = (squares - own * (sums + others)).clamp(min=0) + 1e-3 * diagonal
        cosine, whitened = (others * (squares * diagonal).rsqrt()).chunk(2, 1)
        ridge = (others / (1 - diagonal).clamp(min=1e-3))[:, graphs.views :]
        ridge = ridge + votes.mean(0)[candidates][:, None]
        walk = chosen(walk).clamp(min=0) / (self.steps - 1)
        return torch.stack([chosen(first), walk, cosine, whitened, ridge])

    def __repr__(self) -> str:
        return f"Evidence(steps={self.steps})"
