"""Layers with their optimiser, and their weights as values that can be sent and averaged."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fslkit.parameters import ParameterCodec
from fslkit.settings import Settings

OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


def import_optimizers() -> None:
    """A process's first optimiser takes seconds to make."""
    torch.optim.SGD([torch.zeros(1)])


class Weights(NamedTuple):
    """Never changed in place, so snapshots can share them."""

    vector: Tensor  # trainable parameters; frozen ones never travel, so they cannot move
    buffers: Tensor  # float64, which holds integer counters exactly; never compressed

    def same_as(self, other: "Weights") -> bool:
        pairs = zip(self, other, strict=True)
        return all(a is b or torch.equal(a, b.to(a.device)) for a, b in pairs)

    def to(self, device: torch.device) -> "Weights":
        """Those that come from a file or a socket are on the host."""
        return self._replace(vector=self.vector.to(device))


NO_WEIGHTS = Weights(torch.zeros(0), torch.zeros(0, dtype=torch.float64))


def changing(module: nn.Module) -> dict[str, Tensor]:
    """What training may change, by name: trainable parameters, and the buffers that are stored."""
    found: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if p.requires_grad}
    if buffers := dict(module.named_buffers()):
        stored = module.state_dict()
        found |= {name: buffer for name, buffer in buffers.items() if name in stored}
    return found


class Flattener:
    """Reads and writes a module's `Weights`: all of them, or those of these `names`."""

    def __init__(self, module: nn.Module, names: Sequence[str] | None = None) -> None:
        self.module, names = module, list(changing(module)) if names is None else names
        every = dict(module.named_parameters()) if names else {}
        self.named = {name: every[name] for name in names if name in every}
        self.buffer_names = [name for name in names if name not in every]

    @cached_property
    def _codec(self) -> tuple[ParameterCodec, nn.Module]:
        parameters = nn.ParameterList(self.named.values())
        return ParameterCodec(parameters), parameters

    def read(self) -> Weights:
        """The vector is on the module's device, and the buffers on the host."""
        return Weights(self.read_vector(), self.read_buffers())

    def read_vector(self) -> Tensor:
        return self._codec[0].encode(self._codec[1]) if self.named else NO_WEIGHTS.vector

    def write(self, weights: Weights) -> None:
        self.write_vector(weights.vector)
        self.write_buffers(weights.buffers)

    def write_vector(self, vector: Tensor) -> None:
        if self.named:
            self._codec[0].apply_vector(vector, self._codec[1])

    def write_buffers(self, values: Tensor) -> None:
        buffers = self._buffers()
        pieces = values.split([buffer.numel() for buffer in buffers]) if buffers else []
        for buffer, piece in zip(buffers, pieces, strict=True):
            piece = piece if buffer.is_floating_point() else piece.round()
            piece = piece.reshape(buffer.shape).to(buffer.dtype)  # here, since mps has no float64
            buffer.data.copy_(piece)  # .data: a pending backward stays valid

    def read_buffers(self) -> Tensor:
        buffers = [buffer.cpu().double().reshape(-1) for buffer in self._buffers()]
        return torch.cat(buffers) if buffers else NO_WEIGHTS.buffers

    def buffers_as_they_are(self) -> Callable[[], None]:
        """A function that puts them back. They stay on their device meanwhile."""
        copies = [buffer.clone() for buffer in self._buffers()]

        def put_back() -> None:
            for buffer, copy in zip(self._buffers(), copies, strict=True):
                buffer.data.copy_(copy)

        return put_back

    def buffer_sizes(self) -> list[int]:
        return [buffer.numel() for buffer in self._buffers()]

    def _buffers(self) -> list[Tensor]:
        return [self.module.get_buffer(name) for name in self.buffer_names]


class Learner(Flattener):
    """Trains `layers`: "client" at `client_lr` and clipped, any other at `server_lr`.

    Where the server has some layers for one client alone, `names` are theirs, and `common` trains
    the rest. `averaged` are the names that make up a method's `weights()`.
    """

    def __init__(
        self,
        layers: nn.ModuleDict,
        settings: Settings,
        names: Sequence[str] | None = None,
        common: "Learner | None" = None,
        averaged: Sequence[str] | None = None,
    ) -> None:
        super().__init__(layers, names)
        self.layers, self.settings, self.common = layers, settings, common
        self.whole = self if names is None else Flattener(layers)
        self.averaged = self.whole if averaged is None else Flattener(layers, averaged)
        self.parameters = list(self.whole.named.values())
        self.groups: dict[str, list[nn.Parameter]] = {name: [] for name in layers or ["nothing"]}
        for name, parameter in self.named.items():
            self.groups[name.partition(".")[0]].append(parameter)

    @cached_property
    def optimizers(self) -> list[tuple[torch.optim.Optimizer, list[float]]]:
        """Each with its groups' first rates. A user's function is called for each layer."""
        settings = self.settings
        rated = [(group, base_rate(settings, name)) for name, group in self.groups.items()]
        if callable(settings.optimizer):
            made = [_users(settings.optimizer, *pair) for pair in rated if pair[0]]
        else:
            made = [_ours([{"params": group, "lr": rate} for group, rate in rated], settings)]
        return [(each, [group["lr"] for group in each.param_groups]) for each in made]

    @cached_property
    def base_rates(self) -> Tensor:
        """One for each value of the averaged vector."""
        rates = [
            torch.full([parameter.numel()], base_rate(self.settings, name.partition(".")[0]))
            for name, parameter in self.averaged.named.items()
        ]
        return torch.cat([NO_WEIGHTS.vector, *rates]).to(self.averaged.read_vector().device)

    @torch.no_grad()
    def step(self, epoch: int, anchor: Weights | None = None) -> None:
        """Apply the gradients and clear them. With `anchor`, add FedProx's pull towards it."""
        if anchor is not None and self.settings.proximal_mu:
            self._pull_towards(anchor)
        if self.settings.clip_norm:
            self._clip(self.groups.get("client", []))
        factor = rate_factor(self.settings, epoch)
        for optimizer, rates in self.optimizers if self.named else ():
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * factor
            # On a small model, the profiler's and compiler's wrappers cost as much as the step.
            inspect.unwrap(type(optimizer).step)(optimizer)
        if self.common:
            self.common.step(epoch)
        self.clear()

    def _clip(self, parameters: list[nn.Parameter]) -> None:
        """As torch's `clip_grad_norm_`, whose own Python costs more than a small model's sums."""
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, clipping_factor(norm, self.settings))

    def _pull_towards(self, anchor: Weights) -> None:
        parameters = list(self.averaged.named.values())
        pieces = anchor.vector.split([p.numel() for p in parameters]) if parameters else []
        for parameter, piece in zip(parameters, pieces, strict=True):
            if parameter.grad is not None:
                distance = parameter.detach() - piece.reshape(parameter.shape).to(parameter.device)
                parameter.grad.add_(distance, alpha=self.settings.proximal_mu)

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self.named.values()]

    def add_gradients(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self.named.values(), gradients, strict=False):
            if gradient is not None:
                gradient = gradient.to(parameter.device)
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def start_round(self, weights: Weights, names: Sequence[str]) -> None:
        Flattener(self.layers, names).write(weights)
        if self.settings.reset_optimizer:
            vars(self).pop("optimizers", None)

    def optimizer_state(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer, _ in vars(self).get("optimizers", [])]

    def load_optimizer_state(self, states: list[dict[str, Any]]) -> None:
        for (optimizer, _), state in zip(self.optimizers if states else [], states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | state)  # a stack keeps no groups


def _ours(groups: list[dict[str, Any]], settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer not in OPTIMIZERS:
        raise ValueError(f"Setting optimizer: {settings.optimizer} was a function. Give it again.")
    # The fused momentum step fails once a parameter has had its first gradient later than others.
    has_momentum = settings.optimizer == "sgd" and settings.momentum
    options = {"momentum": settings.momentum} if has_momentum else {"fused": True}
    return OPTIMIZERS[str(settings.optimizer)](
        groups, weight_decay=settings.weight_decay, **options
    )


def _users(build: Any, parameters: list[nn.Parameter], rate: float) -> torch.optim.Optimizer:
    if not isinstance(optimizer := build(list(parameters), rate), torch.optim.Optimizer):
        raise ValueError("Setting optimizer: the function must return a torch.optim.Optimizer.")
    return optimizer


def base_rate(settings: Settings, part: str) -> float:
    return settings.client_lr if part == "client" else settings.server_lr


def clipping_factor(norm: Tensor, settings: Settings) -> Tensor:
    return (settings.clip_norm / (norm + 1e-6)).clamp(max=1.0)


def rate_factor(settings: Settings, epoch: int) -> float:
    """1 in the first epoch, then half a cosine wave down towards 0."""
    if settings.lr_schedule == "constant":
        return 1.0
    return 0.5 * (1 + math.cos(math.pi * (epoch - 1) / settings.epochs))


def stashing(layers: nn.Module) -> AbstractContextManager[None]:
    """A later backward pass through what is computed in this block uses today's weights.

    The idea is PipeDream's weight stashing (Harlap et al., arXiv 1806.03377).

    >>> import torch
    >>> layer, x = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    >>> _ = nn.init.constant_(layer.weight, 2)
    >>> with stashing(layer):
    ...     y = layer(x)
    >>> _ = nn.init.constant_(layer.weight, 5)
    >>> torch.autograd.grad(y, x)
    (tensor([2.]),)
    """
    tensors = [*(p for p in layers.parameters() if p.requires_grad), *layers.buffers()]
    places = set(map(_place, tensors)) - {None}

    def keep(tensor: Tensor) -> tuple[Tensor, int]:
        kept = tensor.detach().clone() if _place(tensor) in places else tensor.detach()
        return kept, kept._version

    return saved_tensors_hooks(keep, _unchanged)


def _place(tensor: Tensor) -> int | None:
    """The same for all views of a weight, such as its transpose."""
    return None if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """torch leaves this check to whoever sets the hooks."""
    tensor, version = saved
    if tensor._version != version:
        raise ValueError("a tensor that the backward pass needs was changed in place.")
    return tensor
