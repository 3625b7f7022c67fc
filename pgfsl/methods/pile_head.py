"""A linear head that keeps what was learned from a pile, and answers each new image alone."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pgfsl.methods.heads import LinearHead, Sets, views
from pgfsl.methods.options import LAYERS
from pgfsl.methods.pile_views import DEPTHS
from pgfsl.ops.neighbours import gram

RIDGE = 0.5  # on features of unit variance
PRIOR = 2.0  # images' worth of belief that the support's own head is right as it is
PRIOR_SCALE = 8.0  # of a regression's factor, beside that head's


def pile_head(
    head: LinearHead, first: Tensor, sets: Sets, beliefs: Tensor, voice: Tensor, free: Tensor
) -> tuple[Sets, Tensor, Tensor]:
    """Adds ridge regressions of the pile's ``beliefs`` to the support's ``head``.

    There is one on the feature sets, one on each depth of the middle layers, and one on everything.
    Their factors are those under which the leave-one-out predictions agree best with the beliefs.

    Args:
        head: Of one episode, fitted on its support.
        first: Its logits, ``[images, ways]``.
        sets: Of the support and the pile, each ``[images, ...]``.
        beliefs: Their class probabilities, ``[images, ways]``.
        voice: How much each image counts, ``[images, 1]``.
        free: Which images are the pile's, ``[images, 1]``.

    Returns:
        The weights ``[d, ways]`` by feature set, the bias ``[1, ways]``, and the factor by which
        ``head`` is part of them, which its patch score needs too.
    """
    layers = [name for name in sorted(sets) if name.endswith(LAYERS)]
    # A block is one vector per image: a whole set, or one depth of it.
    blocks = [(name, 0) for name in views(sets)], [(n, d) for n in layers for d in range(DEPTHS)]
    units = {
        name: normalize(sets[name], dim=-1).view(len(voice), -1, sets[name].size(-1))
        for name in (*views(sets), *layers)
    }
    mixes = [dict.fromkeys(blocks[0], 1 / len(blocks[0]))]
    if layers:
        mixes += [dict.fromkeys(blocks[1][d::DEPTHS], 1 / len(layers)) for d in range(DEPTHS)]
        mixes.append({block: 0.5 / len(part) for part in blocks for block in part})

    mass = (voice * beliefs).sum(0)
    share = voice * (beliefs / mass).sum(1, keepdim=True) * mass.mean()  # classes count equally
    means = {name: (share[..., None] * x).sum(0) / share.sum() for name, x in units.items()}
    centred = {name: x - means[name] for name, x in units.items()}
    gains = {
        name: x.square().sum(-1).mean(0).clamp(min=1e-6).rsqrt() for name, x in centred.items()
    }
    targets = beliefs - 1 / len(mass)

    solved, left_out = [], [first]
    for mix in mixes:
        factors = [gains[name][depth] * part**0.5 for (name, depth), part in mix.items()]
        x = torch.cat(
            [f * centred[name][:, d] for f, (name, d) in zip(factors, mix, strict=True)], 1
        )
        weights, predictions = _ridge(share.sqrt() * x, share.sqrt() * targets)
        parts = weights.split([units[name].size(-1) for name, _ in mix])
        solved.append([f * part for f, part in zip(factors, parts, strict=True)])
        left_out.append(PRIOR_SCALE * predictions / share.sqrt().clamp(min=1e-6))
    own, *factors = _agreeing(torch.stack(left_out, -1), beliefs, voice * free)

    out = {name: x.new_zeros(*x.shape[1:], len(mass)) for name, x in units.items()}
    for mix, parts, factor in zip(mixes, solved, factors, strict=True):
        for (name, depth), part in zip(mix, parts, strict=True):
            out[name][depth] += PRIOR_SCALE * factor * part
    out = {name: w.flatten(0, 1) for name, w in out.items()}
    bias = own * head.scale * head.bias[0] - sum(
        means[name].flatten() @ w for name, w in out.items()
    )
    for name, weight in head.weights_by_set.items():
        out[name] = out.get(name, 0) + own * head.scale * weight[0]
    return out, bias, own * head.scale


def _ridge(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weights, and each row's prediction when it is left out."""
    penalty = RIDGE * torch.eye(min(x.shape)).to(x)
    if len(x) < x.size(1):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram(x) + penalty))
        weights, free = x.T @ (inverse @ targets), RIDGE * inverse.diagonal()
    else:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram(x.T) + penalty))
        weights, free = inverse @ (x.T @ targets), 1 - (x @ inverse * x).sum(1)
    return weights, targets - (targets - x @ weights) / free[:, None]


def _agreeing(logits: Tensor, beliefs: Tensor, weight: Tensor) -> Tensor:
    """Fits the factors on ``[images, ways, sources]`` to the beliefs, by damped Newton steps."""
    prior = torch.eye(logits.size(2)).to(logits)[0]
    factors, penalty = prior.clone(), PRIOR * torch.eye(len(prior)).to(logits)
    for _ in range(30):
        p = (logits @ factors).softmax(1)
        centred = logits - (p[..., None] * logits).sum(1, keepdim=True)
        gradient = torch.einsum("nc,ncs->s", weight * (p - beliefs), logits) + PRIOR * (
            factors - prior
        )
        hessian = ((weight * p)[..., None] * centred).flatten(0, 1).T @ centred.flatten(
            0, 1
        ) + penalty
        step = torch.linalg.solve(hessian, gradient)
        factors = factors - step / (1 + 2 * step.norm())
    return factors
