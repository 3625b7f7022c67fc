"""Which support patches matter: those that classmates share and other classes lack."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from pgfsl.graph.edges import edge_cosine
from pgfsl.ops.top_l import top_l_sum
from pgfsl.ops.transfers import on_host

# These three suit mosaics of the validation classes of miniImageNet and grocery.
SHARPNESS = 35.0  # of the softmax that turns an image's contrasts into weights
RIVAL_SHARPNESS = 10.0  # of the soft maximum over the other classes' images
AFFINITY_SHARPNESS = 5.0  # of the edges within an image
MAX_CLASSMATES, MAX_RIVALS = 8, 20  # images that one is compared with, so that time is linear
IMAGES_AT_ONCE = 32  # a support this small is compared all with all, in one product
PAIRS_AT_ONCE = 1 << 22  # of patches within images


class BestMatch(MessagePassing):
    r"""Each patch's best cosine in each of some images: :math:`\max_{j \in m} \cos(x_i, x_j)`.

    Given ``edge_index``, a patch meets only its neighbours, and gets 0 for an image in which it
    has none. Without it, on the fused route, it meets all patches.

    Shapes:
        ``x`` is ``[images, patches, d]``, padded where ``mask`` ``[images, patches]`` is False.
        ``partners`` lists the images to look in, ``[images, partners]``. ``edge_index`` counts
        the real patches. The output is ``[images, patches, partners]``.

    Example:
        >>> x, mask = torch.randn(3, 4, 8), torch.ones(3, 4, dtype=torch.bool)
        >>> BestMatch()(x, mask, torch.tensor([[1, 2], [0, 2], [0, 1]])).shape
        torch.Size([3, 4, 2])
    """

    def __init__(self) -> None:
        super().__init__(aggr=None, node_dim=0)

    def forward(
        self, x: Tensor, mask: Tensor, partners: Tensor, edge_index: Tensor | None = None
    ) -> Tensor:
        if edge_index is None:
            return self._fused(x, mask, partners) * mask[..., None]
        nodes, image = x[mask], mask.nonzero()[:, 0]
        best = self.propagate(
            edge_index,
            size=(len(nodes), len(nodes)),
            cosine=edge_cosine(nodes, nodes, edge_index),
            image=image[edge_index[0]],
            images=len(x),
        )
        return _padded(best.gather(1, partners[image]), mask)

    def message(self, cosine: Tensor) -> Tensor:
        return cosine

    def aggregate(
        self, inputs: Tensor, index: Tensor, dim_size: int, image: Tensor, images: int
    ) -> Tensor:
        return scatter(inputs, index * images + image, 0, dim_size * images, "max").view(-1, images)

    def _fused(self, x: Tensor, mask: Tensor, partners: Tensor) -> Tensor:
        if not partners.numel():
            return x.new_zeros(*mask.shape, 0)
        x = normalize(x, dim=-1)
        if not on_host(mask).all():  # a repeated patch changes no maximum
            x = torch.where(mask[..., None], x, x[:, :1])
        if len(x) <= IMAGES_AT_ONCE:
            best = top_l_sum(x.flatten(0, 1)[None], x[None], 1).view(*mask.shape, len(x))
            return best.gather(2, partners[:, None].expand(-1, x.size(1), -1))
        best = x.new_empty(*mask.shape, partners.size(1))  # small results would split the heap
        for i, (own, others) in enumerate(zip(x, partners, strict=True)):
            best[i] = top_l_sum(own[None], x.index_select(0, others)[None], 1)[0]
        return best


class ImageConv(MessagePassing):
    r"""GCN steps without weights among the patches of each image: :math:`\hat{A} V`.

    :math:`A_{ij} = e^{5 (\cos(x_i, x_j) - 1)}`, so values spread among patches that look alike.
    Given ``edge_index``, it uses those of its edges that stay within an image.

    Args:
        steps: How often the values are propagated.
        norm: ``"sym"`` for :math:`\hat{A} = D^{-1/2} A D^{-1/2}`, or ``"rw"`` for :math:`D^{-1} A`.
        cosine: If False, all edges weigh 1.
        residual: If True, each step is averaged with its input.

    Shapes:
        ``values`` is ``[images, patches, channels]``, and so is the output. ``x``, ``mask`` and
        ``edge_index`` are as for `BestMatch`.
    """

    def __init__(
        self,
        steps: int = 1,
        *,
        norm: Literal["sym", "rw"] = "sym",
        cosine: bool = True,
        residual: bool = True,
    ) -> None:
        super().__init__(aggr="add")
        self.steps, self.norm, self.residual = steps, norm, residual
        self.sharpness = AFFINITY_SHARPNESS * cosine
        self.powers = {"sym": (-0.5, -0.5), "rw": (-1.0, 0.0)}[norm]  # of D, left and right of A

    def forward(
        self, values: Tensor, x: Tensor, mask: Tensor, edge_index: Tensor | None = None
    ) -> Tensor:
        if edge_index is None:
            size = max(1, PAIRS_AT_ONCE // x.size(1) ** 2)
            chunks = zip(values.split(size), x.split(size), mask.split(size), strict=True)
            return torch.cat([self._fused(*chunk) for chunk in chunks])
        nodes, (source, target) = x[mask], mask.nonzero()[:, 0][edge_index]
        weight = self._affinity(edge_cosine(nodes, nodes, edge_index)) * (source == target)
        degree = scatter(weight, edge_index[1], 0, len(nodes), "sum")[:, None]
        out = self._steps(
            values[mask], degree, lambda v: self.propagate(edge_index, values=v, weight=weight)
        )
        return _padded(out, mask)

    def message(self, values_j: Tensor, weight: Tensor) -> Tensor:
        return weight[:, None] * values_j

    def __repr__(self) -> str:
        return f"ImageConv({self.steps}, norm={self.norm!r})"

    def _fused(self, values: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        x = normalize(x, dim=-1)
        weight = self._affinity(x @ x.mT) * (mask[:, None] & mask[..., None])
        return self._steps(values, weight.sum(2, keepdim=True), weight.matmul)

    def _steps(self, values: Tensor, degree: Tensor, spread: Callable[[Tensor], Tensor]) -> Tensor:
        left, right = (torch.where(degree > 0, degree, 1).pow(power) for power in self.powers)
        for _ in range(self.steps):
            out = left * spread(right * values)
            values = (values + out) / 2 if self.residual else out
        return values

    def _affinity(self, cosine: Tensor) -> Tensor:
        return (self.sharpness * (cosine - 1)).exp()


class PatchContrast(torch.nn.Module):
    r"""Weighs the support patches of one episode by class edges set against rival edges.

    With :math:`b_{im}` patch :math:`i`'s `BestMatch` in image :math:`m`, its contrast is
    :math:`\mathrm{mean}_{m \in classmates}\, b_{im} - \frac{1}{10} \log \mathrm{mean}_{m \in
    rivals}\, e^{10 b_{im}}`. ``conv`` smooths that, and a softmax over each image gives weights.
    An image meets at most its 8 nearest classmates and 20 nearest rivals.

    Args:
        conv: The steps within each image. If it has none, all of an image's patches weigh the same.

    Shapes:
        ``x``, ``mask`` and the two optional ``edge_index`` are as for `BestMatch`. ``y`` is
        ``[images]``, and ``nearness`` ``[images, images]`` ranks the partners. The output is
        ``[images, patches, 1 + len(held_out)]``: the weights, and then the weights as they would
        be without each image in ``held_out``.
    """

    def __init__(self, conv: ImageConv) -> None:
        super().__init__()
        self.best_match, self.conv = BestMatch(), conv

    def forward(
        self,
        x: Tensor,
        mask: Tensor,
        y: Tensor,
        nearness: Tensor,
        held_out: Tensor,
        class_edges: Tensor | None = None,
        rival_edges: Tensor | None = None,
    ) -> Tensor:
        image = torch.arange(len(x), device=x.device)
        absent = pad(held_out, (1, 0), value=-1)  # first no image, then each
        contrast = x.new_zeros(*mask.shape, len(absent))
        if self.conv.steps:
            same, other = y[:, None] == y, image[:, None] != image
            shots = on_host(y).unique(return_counts=True)[1].tolist()
            most = min(MAX_CLASSMATES, max(shots) - 1), min(MAX_RIVALS, len(y) - min(shots))
            mates, mate_shares = _partners(nearness, same & other, most[0], absent)
            rivals, rival_shares = _partners(nearness, ~same, most[1], absent)
            if class_edges is None and rival_edges is None:
                best = self.best_match(x, mask, torch.cat([mates, rivals], 1))
                shared, common = best.split([mates.size(1), rivals.size(1)], 2)
            else:
                shared = self.best_match(x, mask, mates, class_edges)
                common = self.best_match(x, mask, rivals, rival_edges)
            common = (RIVAL_SHARPNESS * common).exp() @ rival_shares
            common = torch.where(common > 0, common, 1).log() / RIVAL_SHARPNESS
            contrast = self.conv(shared @ mate_shares - common, x, mask, class_edges)
        weights = (SHARPNESS * contrast).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        return weights * (image[:, None] != absent)[:, None]


def _partners(
    nearness: Tensor, allowed: Tensor, count: int, absent: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each image's nearest allowed images, ``[images, partners]``, and their shares in a
    mean from which one is absent, ``[images, partners, len(absent)]``.
    """
    partners = nearness.masked_fill(~allowed, -torch.inf).topk(count).indices
    present = allowed.gather(1, partners)[..., None] & (partners[..., None] != absent)
    return partners, present.to(nearness.dtype) / present.sum(1, keepdim=True).clamp(min=1)


def _padded(rows: Tensor, mask: Tensor) -> Tensor:
    return rows.new_zeros(*mask.shape, rows.size(1)).index_put((mask,), rows)
