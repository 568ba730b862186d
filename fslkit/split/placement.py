"""Where each weight of the model lives for a client, and with whom it is shared.

A weight is on the client or on the server, and it is averaged, personal, or common:

| holder | kind | meaning |
|---|---|---|
| client | `sent` | Uploaded, and replaced by the average. |
| client | `kept` | Personal: never averaged. |
| server | `common` | One copy learns from every client. |
| server | `averaged` | A copy for this client, averaged with whoever else has one. |
| server | `personal` | A copy for this client, never averaged. |

Plain split learning has only `sent` and `common`. Personal layers, a server half for each client
and a cut for each client are other entries in this table, and the rest of the core only reads it.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fslkit._support.messages import unknown
from fslkit.split.model.halves import Halves
from fslkit.split.model.layers import last_with_weights, learns
from fslkit.split.model.learner import Flattener, Weights, changing
from fslkit.split.wire.lanes import WeightsFormat

NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Placement:
    """For all clients with one cut. `held` and `served` are views of the initial model."""

    def __init__(self, halves: Halves, held: nn.ModuleDict, served: nn.ModuleDict) -> None:
        self.halves, self.held, self.served = halves, held, served
        self.learns_before_the_cut = learns(before_the_cut(held))

    def sort(self, averaged: list[Tensor], personal: set[Tensor], common: list[Tensor]) -> None:
        """`averaged` is in the order of the federation's weights, and `common` in the server's."""
        held, served, shared = changing(self.held), changing(self.served), set(averaged)
        self.sent = [name for name, tensor in held.items() if tensor in shared]
        self.kept = [name for name, tensor in held.items() if tensor in personal]
        self.averaged = [name for name, tensor in served.items() if tensor in shared]
        self.personal = [name for name, tensor in served.items() if tensor in personal]
        self.own = [
            name for name, tensor in served.items() if tensor in shared or tensor in personal
        ]
        names = {tensor: name for name, tensor in served.items()}
        self.common = [names[tensor] for tensor in common]
        self.sent_part = Part(averaged, [held[name] for name in self.sent])
        self.averaged_part = Part(averaged, [served[name] for name in self.averaged])

    @cached_property
    def sent_format(self) -> WeightsFormat:
        return WeightsFormat(Flattener(self.held, self.sent), self.halves.device)

    @cached_property
    def served_format(self) -> WeightsFormat:
        return WeightsFormat(Flattener(self.served), self.halves.device)

    @cached_property
    def first_kept(self) -> Weights:
        return Flattener(self.held, self.kept).read()

    @cached_property
    def first_personal(self) -> Weights:
        return Flattener(self.served, self.personal).read()

    def forget_initial(self) -> None:
        for name in ("sent_format", "served_format", "first_kept", "first_personal"):
            vars(self).pop(name, None)


def before_the_cut(held: nn.ModuleDict) -> nn.ModuleDict:
    """Of a client's layers, those that make its activation."""
    return nn.ModuleDict({name: held[name] for name in held if name not in ("server", "loss")})


class Part:
    """Where some tensors lie in the `Weights` of all that are averaged."""

    def __init__(self, every: Sequence[Tensor], some: Sequence[Tensor]) -> None:
        self.is_all = list(map(id, every)) == list(map(id, some))
        ends, places = [0, 0], {}
        for tensor in every:
            kind = _kind(tensor)
            places[tensor] = slice(ends[kind], ends[kind] + tensor.numel())
            ends[kind] += tensor.numel()
        self.places = [[places[t] for t in some if _kind(t) == kind] for kind in (0, 1)]

    def take(self, weights: Weights) -> Weights:
        if self.is_all:
            return weights
        pairs = zip(weights, self.places, strict=True)
        return Weights(*(torch.cat([all_[:0], *(all_[at] for at in own)]) for all_, own in pairs))

    def put(self, weights: Weights, part: Weights) -> Weights:
        """`weights`, with `part` in its place."""
        if self.is_all or not any(self.places):
            return part if self.is_all else weights
        result = Weights(weights.vector.to(part.vector.device, copy=True), weights.buffers.clone())
        for whole, values, places in zip(result, part, self.places, strict=True):
            sizes = [place.stop - place.start for place in places]
            for place, piece in zip(places, values.split(sizes), strict=False):
                whole[place] = piece
        return result


def _kind(tensor: Tensor) -> int:
    """Its place in `Weights`: the vector, or the buffers."""
    return int(not isinstance(tensor, nn.Parameter))


def weights_of(tensors: Sequence[Tensor]) -> Weights:
    vector, buffers = (
        [tensor.detach().reshape(-1).to(dtype) for tensor in tensors if _kind(tensor) == kind]
        + [torch.zeros(0, dtype=dtype)]
        for kind, dtype in enumerate((torch.float32, torch.float64))
    )
    return Weights(torch.cat(vector), torch.cat(buffers))


def tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """What training may change in them, each tensor once."""
    return list(dict.fromkeys(t for module in modules for t in changing(module).values()))


def personal_tensors(layers: nn.ModuleDict, names: Sequence[str]) -> set[Tensor]:
    """What the setting `personal` names among these layers."""
    modules = dict(layers.named_modules(remove_duplicate=False))
    found: set[Tensor] = set()
    for name in names:
        if name == "head":
            chosen = [last_with_weights(layers["client"], layers["server"]) or nn.Identity()]
        elif name == "norm":
            chosen = [layer for layer in modules.values() if isinstance(layer, NORMS)]
        elif name and name in modules:
            chosen = [modules[name]]
        else:
            known = ["head", "norm", *(n for n, m in modules.items() if n and changing(m))]
            raise ValueError(
                "Setting personal: " + unknown("layer", name, known, listing=len(known) <= 30)
            )
        if not (tensors := tensors_of(chosen)):
            raise ValueError(
                f"Setting personal={name!r}: the model has no such layer that learns. Name another."
            )
        found.update(tensors)
    return found
