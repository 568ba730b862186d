"""Each example's own gradient; and their sum, clipped and noised.

Every example is computed alone, as a batch of one, on its own view of the weights. An ordinary
`backward` then leaves a gradient for each, and no layer or loss can let one example sway another.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import vmap

from fslkit.split.model.layers import Swapping
from fslkit.split.model.nests import Nest, mapped, tensors_in


class Singles(list[Nest]):
    """Batches of one example each, which may differ in shape."""


def singles(batch: Nest) -> Singles:
    if isinstance(batch, Singles):
        return batch
    return Singles(mapped(lambda t: t[n : n + 1], batch) for n in range(_count(batch)))  # noqa: B023


def stacked(batch: Nest) -> Nest:
    if not isinstance(batch, Singles):
        return batch
    try:
        return mapped(lambda *column: torch.cat(column), *batch)
    except RuntimeError:
        raise ValueError(
            "under dp_epsilon each example is computed alone, and these differ in shape at the "
            "cut or in their labels. Pad them all to one fixed length, or choose fedavg"
        ) from None


def _count(batch: Nest) -> int:
    if isinstance(batch, Singles):
        return len(batch)
    counts = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in(batch)}
    if len(counts) != 1 or 0 in counts:
        raise ValueError("under dp_epsilon, each tensor of a batch needs a row for each example")
    return counts.pop()


class PerExample:
    """One step of one end. `at_once` vectorises the examples, which not every layer allows."""

    def __init__(self, layers: nn.Module, at_once: bool) -> None:
        self.swapping, self.at_once = Swapping(layers), at_once
        self.weights = {name: p for name, p in layers.named_parameters() if p.requires_grad}
        self.buffers = dict(layers.named_buffers())
        self.views: dict[str, Tensor] = {}  # (examples, *the weight's shape), with no copy

    def map(self, function: Callable[..., Nest], *batches: Nest) -> Nest:
        """`function` of each example. The result is `Singles`, unless they went at once."""
        if len(counts := {_count(batch) for batch in batches}) > 1:
            raise ValueError("its labels are not one for each example")
        count = counts.pop()
        self.views = self.views or {
            name: weight.detach().expand(count, *weight.shape).requires_grad_()
            for name, weight in self.weights.items()
        }

        def alone(own: dict[str, Tensor], *example: Nest) -> Nest:
            # What a layer notes in its buffers is thrown away, since that would carry no noise.
            buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
            return self.swapping.run(function, own | buffers, *example)

        if self.at_once and not any(isinstance(batch, Singles) for batch in batches):
            ones = [mapped(lambda tensor: tensor[:, None], batch) for batch in batches]
            results = vmap(alone, randomness="different")(self.views, *ones)
            return mapped(lambda tensor: tensor.flatten(0, 1), results)
        rows = {name: view.unbind() for name, view in self.views.items()}
        return Singles(
            alone({name: rows[name][n] for name in rows}, *example)
            for n, example in enumerate(zip(*map(singles, batches), strict=True))
        )

    def clipped_sum(self, bound: float) -> dict[str, Tensor]:
        """No example adds more than `bound` in norm. One whose gradient is not finite adds 0."""
        found = {n: view.grad for n, view in self.views.items() if view.grad is not None}
        rows = {name: gradient.reshape(len(gradient), -1) for name, gradient in found.items()}
        if not rows:
            return {}
        norms = torch.stack([each.norm(dim=1) for each in rows.values()]).norm(dim=0)
        if not (finite := norms.isfinite()).all():
            rows, norms = {name: each[finite] for name, each in rows.items()}, norms[finite]
        shrink = bound / norms.clamp(min=bound)
        return {name: shrink.to(each.dtype) @ each for name, each in rows.items()}

    def set_gradients(self, sums: dict[str, Tensor], noise: Tensor, expected: float) -> None:
        """Divide by the expected size of a batch. Its real size would tell who was in it."""
        pieces = noise.split([weight.numel() for weight in self.weights.values()])
        for (name, weight), piece in zip(self.weights.items(), pieces, strict=True):
            total = piece + sums[name].cpu() if name in sums else piece  # mps has no float64
            weight.grad = torch.empty_like(weight).copy_((total / expected).view(weight.shape))
