"""Several clients' weights and optimisers, as tensors with a row for each client.

The rules are those of torch's SGD, Adam and AdamW. Those cannot be used as they are, since each
client has its own count of steps, and its own norm to clip.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fslkit.settings import Settings
from fslkit.split.model.learner import base_rate, clipping_factor, rate_factor
from fslkit.split.model.nests import mapped

Named = dict[str, Tensor]
BETAS, EPSILON = (0.9, 0.999), 1e-8  # torch's defaults for Adam


def taken_apart(vectors: Tensor, shapes: dict[str, torch.Size]) -> Named:
    """(clients, values) -> each weight by name. These are views."""
    pieces = vectors.split([shape.numel() for shape in shapes.values()], dim=1) if shapes else ()
    pairs = zip(shapes.items(), pieces, strict=True)
    return {name: piece.view(len(piece), *shape) for (name, shape), piece in pairs}


def laid_out(rows: Tensor) -> Tensor:
    """A copy in which a matrix is transposed in memory, as a linear layer's gradient will be."""
    if rows.ndim == 3:
        return rows.mT.clone(memory_format=torch.contiguous_format).mT
    return rows.clone(memory_format=torch.contiguous_format)


def joined(weights: Named, shapes: dict[str, torch.Size]) -> Tensor:
    """The inverse of `taken_apart`, as a copy."""
    first = next(iter(weights.values()))
    vectors = first.new_empty(len(first), sum(shape.numel() for shape in shapes.values()))
    for name, piece in taken_apart(vectors, shapes).items():
        piece.copy_(weights[name].detach())
    return vectors


def stacked_moments(states: Sequence[Any], weights: Named, settings: Settings) -> dict[str, Named]:
    """From each client's list of `state_dict`s, which is empty before its first step."""
    kinds = ["momentum_buffer"] * bool(settings.momentum)
    kinds = kinds if settings.optimizer == "sgd" else ["step", "exp_avg", "exp_avg_sq"]
    moments = {
        name: {
            kind: weight.new_zeros(len(weight)) if kind == "step" else torch.zeros_like(weight)
            for kind in kinds
        }
        for name, weight in weights.items()
    }
    for row, state in enumerate(states if kinds else ()):
        for place, own in enumerate(moments.values()):
            for kind, value in state[0]["state"].get(place, {}).items() if state else ():
                own[kind][row] = value
    return moments


def optimizer_state(moments: dict[str, Named], row: int) -> list[dict[str, Any]]:
    """One client's, as torch's optimiser would give it."""
    if not any(moments.values()):
        return []
    own = mapped(lambda rows: rows[row].clone(memory_format=torch.contiguous_format), moments)
    return [{"state": dict(enumerate(own.values()))}]


@torch.no_grad()
def step(
    weights: Named, moments: dict[str, Named], anchors: Named, settings: Settings, epoch: int
) -> None:
    """What `Learner.step` does for one client."""
    gradients: dict[str, Any] = {name: weight.grad for name, weight in weights.items()}
    for name, anchor in anchors.items():
        gradients[name].add_(weights[name] - anchor, alpha=settings.proximal_mu)
    if settings.clip_norm:
        _clip([own for name, own in gradients.items() if name.startswith("client.")], settings)
    update = _sgd if settings.optimizer == "sgd" else _adam
    for name, weight in weights.items():
        rate = base_rate(settings, name.partition(".")[0]) * rate_factor(settings, epoch)
        if settings.weight_decay and settings.optimizer == "adamw":
            weight.mul_(1 - rate * settings.weight_decay)
        elif settings.weight_decay:
            gradients[name].add_(weight, alpha=settings.weight_decay)
        weight.sub_(update(gradients[name], moments[name], settings), alpha=rate)
        weight.grad = None


def _clip(gradients: list[Tensor], settings: Settings) -> None:
    if not gradients:
        return
    norms = [torch.linalg.vector_norm(g[..., None], dim=[*range(1, g.ndim + 1)]) for g in gradients]
    factor = clipping_factor(torch.linalg.vector_norm(torch.stack(norms), dim=0), settings)
    for gradient in gradients:
        gradient.mul_(_by_row(factor, gradient))


def _sgd(gradient: Tensor, moments: Named, settings: Settings) -> Tensor:
    if not settings.momentum:
        return gradient
    return moments["momentum_buffer"].mul_(settings.momentum).add_(gradient)


def _adam(gradient: Tensor, moments: Named, settings: Settings) -> Tensor:
    steps = moments["step"].add_(1)
    mean = moments["exp_avg"].lerp_(gradient, 1 - BETAS[0])
    square = moments["exp_avg_sq"].mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
    # 1 - beta**steps, without losing most of float32's digits.
    biases = [_by_row(-(steps * math.log(beta)).expm1(), gradient) for beta in BETAS]
    spread = square.div(biases[1]).sqrt_().add_(EPSILON).mul_(biases[0])
    return torch.div(mean, spread, out=spread)


def _by_row(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))
