"""What a host tells its devices, and how it answers them. proto/fsl.proto has the conversation."""

import copy
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fslkit._store.models import READ_WITH, RENAMED
from fslkit.provenance import weights_hash
from fslkit.settings import Settings, names
from fslkit.split.coordinator import shared_settings
from fslkit.split.methods.base import defines
from fslkit.split.methods.messages import Exact
from fslkit.split.model.halves import own_copy
from fslkit.split.model.layers import frozen_hash, stored_state
from fslkit.split.model.nests import Nest, call, mapped, tensors_in
from fslkit.split.model.parties import Parties
from fslkit.split.model.task import Task
from fslkit.split.placement import before_the_cut
from fslkit.split.plan import build_method
from fslkit.split.predicting import ThroughTheCut, TrainedModel
from fslkit.split.stored import cut_shape
from fslkit.split.wire.encoding import ALWAYS_ALLOWED, LONGER_INPUTS, Packer
from fslkit.split.wire.lanes import Lanes
from fslkit.split.wire.protocol import PROTOCOL, Query, Tree

MOST_VALUES = 2**26  # in one request
MOST_EXAMPLES = 4096  # in one request
MOST_CACHE_BYTES = 4 * 2**30  # of all devices together


def packer(codec: str, limit: int) -> Packer:
    """Both ends make the same one for each stream."""
    return Packer(Lanes(Settings(codec=codec), 0), limit)


def _adapting(settings: Settings) -> str | None:
    """The name of the method's class, if it changes the model, so that a device needs it too."""
    method = names.users_own("method", settings.method) and build_method(settings)[0]
    return type(method).__name__ if method and defines(method, "adapt") else None


class Service:
    """`reading` names the settings by which the run read its files. `at_once` requests compute."""

    def __init__(
        self, model: TrainedModel, codec: str, reading: Sequence[str], at_once: int
    ) -> None:
        if isinstance(model.task.client, Parties):
            raise ValueError(
                f"{model.path} is a vertical run, whose parties would all have to ask at once, so "
                "it cannot be hosted. Use fslkit predict with their files."
            )
        self.model, self.codec = model, codec
        self.choosing, self.computing = threading.Lock(), threading.Semaphore(at_once)
        self.sessions: WeakSet[Session] = WeakSet()
        packer(codec, 0).lanes.build("evaluation")  # a misspelt name should fail now
        if model.crossing:  # and so should a method that is not at hand
            model.task_for("", next(iter(model.crossing["clients"])))
        self.is_personal = bool(model.crossing) or None not in model.models
        self.server = None if self.is_personal else own_copy(model.task)._for_service()
        self._measure(model.task)
        self.base_hashes: dict[Any, str] = {}
        self.description = self._described(reading)
        model.path = Path("the model")  # as errors call it, which devices read

    def _measure(self, task: Task) -> None:
        """The most values in a request; and the shapes of its examples, if those are fixed."""
        self.limit, self.shapes = ALWAYS_ALLOWED, None
        if task.example is not None:
            with torch.no_grad():
                tensors = tensors_in(call(task.client, task.example[0]))
            batch = task.evaluation_batch_size or self.model.settings.batch_size
            values = batch * sum(map(Tensor.numel, tensors)) // len(task.example[1])
            is_fixed = task.fixed_input_shape and not self.model.crossing
            self.limit = min(
                max(values * (1 if is_fixed else LONGER_INPUTS), self.limit), MOST_VALUES
            )
            self.shapes = [tensor.shape[1:] for tensor in tensors] if is_fixed else None

    def _described(self, reading: Sequence[str]) -> Tree:
        model, first = self.model, next(iter(self.model.models.values()))
        stated, crossing = model.settings.to_dict(), model.crossing
        return {
            "model": weights_hash(first)[-16:],
            "settings": shared_settings(model.settings),
            "reading": {name: stated[name] for name in reading if name in stated},
            "custom": {
                key: model.custom[key] for key in (READ_WITH, RENAMED) if key in model.custom
            },
            "extras": model.extras,
            "cut_shape": cut_shape(first) if model.settings.bottleneck else (),
            "crossing": crossing and {key: crossing[key] for key in ("epoch", "cuts")},
            "method": crossing["name"] if crossing else _adapting(model.settings),
            "is_personal": self.is_personal,
            "was_served": model.task._was_served,
            "codec": self.codec,
        }

    def half_for(self, name: str, client: str | None) -> tuple[Tree, Task, Callable[[Nest], Nest]]:
        """For a device: its half; and to stay here, its own task and the method's `from_cut`."""
        with self.choosing:
            task, hook = self.model.task_for(name, client), lambda activation: activation
            own: Tree = {}
            if isinstance(task.client, ThroughTheCut):
                path = task.client.path
                half, hook = before_the_cut(path.ends[0].layers), path.received
                own = {
                    "client": path.name,
                    "method": self.model.crossing["clients"][path.name]["method"],
                }
            else:
                task = own_copy(task) if self.server is None else copy.copy(task)
                task.server = task.server if self.server is None else self.server
                half = nn.ModuleDict({"client": task.client})
            task._is_hosted = True
            weights = stored_state(half, bool(task.base_model))
            if task.base_model and (key := tuple(weights)) not in self.base_hashes:
                self.base_hashes[key] = frozen_hash(half)
            sent = {"weights": dict(weights), "base": self.base_hashes.get(tuple(weights), "")}
            return sent | own | {"owner": task._owner}, task, hook


class Session:
    """One stream of one device."""

    def __init__(self, service: Service) -> None:
        self.service, self.packer = service, packer(service.codec, service.limit)
        self.task: Task | None = None
        self.remembered = 0  # bytes
        with service.choosing:
            service.sessions.add(self)

    def __call__(self, query: Query) -> Query:
        if query.state is not None:
            return Query(self._set_up(query.state))
        if self.task is None:
            raise ValueError("it has not fetched its half")
        with self.service.computing, torch.no_grad():
            request = self.packer.unpack("evaluation", query.items)
            question, activation = request.pop("question"), request.pop("activation", None)
            self._check(activation, request)
            received = None if activation is None else self.from_cut(activation)
            answer = self.task._answer(question, received, **request)
        self._count(self.task._remembered_bytes())
        return Query(items=self.packer.pack("evaluation", {"answer": mapped(Exact, answer)}))

    def _count(self, remembered: int) -> None:
        self.remembered = remembered
        with self.service.choosing:
            if sum(own.remembered for own in self.service.sessions) > MOST_CACHE_BYTES:
                self.remembered = 0
                raise ValueError(f"its caches hold {MOST_CACHE_BYTES >> 30} GiB. Try again later")

    def _set_up(self, asked: Tree) -> Tree:
        description = self.service.description
        if asked.get("protocol") != PROTOCOL:
            raise ValueError(f"it speaks protocol {PROTOCOL}. Install the same fslkit on both")
        if "model" not in asked:
            return description
        if asked["model"] != description["model"]:
            raise ValueError("it has had another model since this device began. Try again")
        client = asked["client"] and str(asked["client"])
        sent, self.task, self.from_cut = self.service.half_for(str(asked["name"]), client)
        return sent

    def _check(self, activation: Nest, options: dict[str, Any]) -> None:
        tensors, service = tensors_in(activation), self.service
        if "labels" in options or tensors_in(options):
            raise ValueError("it sends more than an activation")
        if sum(map(Tensor.numel, tensors)) > service.limit:
            raise ValueError(f"its activation has over {service.limit:,} values")
        examples = min((len(tensor) for tensor in tensors if tensor.ndim), default=0)
        if max(examples, options.get("count", 0)) > MOST_EXAMPLES:
            raise ValueError(f"it has over {MOST_EXAMPLES:,} examples")
        if service.shapes and service.shapes != [tensor.shape[1:] for tensor in tensors]:
            raise ValueError("its activation does not have the shape of this model's")
