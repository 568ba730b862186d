"""Averaging rules. `vectors` has a row for each client, and `weights` sum to 1."""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from fslkit.settings import Settings
from fslkit.settings.own import build

CACHED_VALUES = 2**17


def mean(vectors: Tensor, weights: Tensor) -> Tensor:
    """In float64 where there is such. A CPU takes as many columns at once as its cache holds."""
    shares = weights.to(vectors.device, torch.float32 if vectors.is_mps else torch.float64)
    parts = (
        vectors.split(max(CACHED_VALUES // len(vectors), 64), -1) if vectors.is_cpu else [vectors]
    )
    return torch.cat([(shares @ part.to(shares.dtype)).to(vectors.dtype) for part in parts])


def median(vectors: Tensor, weights: Tensor) -> Tensor:
    """Of an even count, the mean of the middle two. torch's own median takes the lower."""
    return _trimmed(vectors, (len(vectors) - 1) // 2)


def _trimmed(vectors: Tensor, dropped: int) -> Tensor:
    return vectors.sort(dim=0).values[dropped : len(vectors) - dropped].mean(dim=0)


class TrimmedMean:
    """For each weight, the plain mean without the extremes (Yin et al., arXiv 1803.01498)."""

    def __init__(self, settings: Settings) -> None:
        self.ratio = settings.trim_ratio

    def __call__(self, vectors: Tensor, weights: Tensor) -> Tensor:
        count = len(vectors)
        dropped = min(math.ceil(round(self.ratio * count, 9)), (count - 1) // 2)
        return _trimmed(vectors, dropped)


class FedAvgM:
    """The round's change goes through plain momentum (Hsu et al., arXiv 1909.06335)."""

    def __init__(self, settings: Settings) -> None:
        self.rate, self.momentum = settings.averaging_lr or 1.0, settings.averaging_momentum
        self.velocity = torch.zeros(())

    def __call__(self, vectors: Tensor, weights: Tensor, current: Tensor) -> Tensor:
        change = mean(vectors, weights) - current
        self.velocity = self.momentum * self.velocity.to(change.device) + change
        return current + self.rate * self.velocity


class FedAdam:
    """The round's change goes through Adam (Reddi et al., arXiv 2003.00295, algorithm 2).

    As there, nothing corrects the moments' bias.
    """

    SQUARES_DECAY = 0.99
    TAU = 1e-3  # changes much smaller than this are not scaled up

    def __init__(self, settings: Settings) -> None:
        self.rate, self.momentum = settings.averaging_lr or 0.01, settings.averaging_momentum
        self.velocity, self.squares = torch.zeros(()), torch.tensor(self.TAU**2)

    def __call__(self, vectors: Tensor, weights: Tensor, current: Tensor) -> Tensor:
        change = mean(vectors, weights) - current
        self.velocity, self.squares = (
            self.velocity.to(change.device),
            self.squares.to(change.device),
        )
        self.velocity = self.momentum * self.velocity + (1 - self.momentum) * change
        self.squares = self.SQUARES_DECAY * self.squares + (1 - self.SQUARES_DECAY) * change**2
        return current + self.rate * self.velocity / (self.squares.sqrt() + self.TAU)


class Averaging:
    """The run's rule. `sizes` are those of the parts that are averaged, the clients' first."""

    def __init__(self, settings: Settings, sizes: list[int]) -> None:
        self.rule, self.options = build("averaging", settings)
        if isinstance(settings.averaging, str):  # a registered object starts each run afresh
            self.rule = copy.deepcopy(self.rule)
        if not callable(self.rule):
            raise ValueError("An averaging rule is a name, or a function (vectors, weights).")
        self.sizes, self.sees_current = sizes, _takes_current(self.rule)
        self.is_mean = True  # whether that is what the rule last gave

    def __call__(self, vectors: Tensor, weights: Tensor, current: Tensor) -> Tensor:
        """A user's rule runs on the host, so that it may use NumPy and keep tensors of its own."""
        is_ours = getattr(self.rule, "__module__", None) == __name__
        given = (vectors, weights, current) if is_ours else (vectors.cpu(), weights, current.cpu())
        return self._apply(*given).to(current.device)

    def _apply(self, vectors: Tensor, weights: Tensor, current: Tensor) -> Tensor:
        if self.sees_current:
            return _checked(self.rule(vectors, weights, current=current, **self.options), current)
        parts = [part.contiguous() for part in vectors.split(self.sizes, dim=1)]
        result = torch.cat([_checked(self.rule(p, weights, **self.options), p[0]) for p in parts])
        self.is_mean = self.rule is mean or torch.allclose(
            result, mean(vectors, weights), atol=1e-6
        )
        return result

    def buffers(self, values: Tensor, weights: Tensor) -> Tensor:
        """A robust rule must cover running statistics too, or one client could ruin the model.

        A user's rule is written for the weights alone. Unless it gave their mean, or is a server's
        optimiser, it may well be a defence, and the median stands in for it.
        """
        if self.rule is median or isinstance(self.rule, TrimmedMean):
            return self.rule(values, weights)
        return mean(values, weights) if self.is_mean else median(values, weights)


def _takes_current(rule: Any) -> bool:
    try:
        return "current" in inspect.signature(getattr(rule, "forward", rule)).parameters
    except ValueError:  # some compiled functions have no signature
        return False


def _checked(vector: Any, like: Tensor) -> Tensor:
    if not isinstance(vector, Tensor) or vector.shape != like.shape:
        raise ValueError("An averaging rule must return one vector, as long as each of its rows.")
    if not torch.isfinite(vector).all():
        raise ValueError("The averaging rule returned NaN or infinity.")
    return vector.detach().float()
