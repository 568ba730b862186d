"""A method applied to a model: who holds which layers, and what the two together rule out."""

import inspect
import threading
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from fslkit._support.messages import blaming
from fslkit.split.methods.base import (
    HOOKS,
    MODEL,
    Method,
    crosses,
    defines,
    is_built_in,
    misspelt_hooks,
)
from fslkit.split.model.halves import Halves, short_hash
from fslkit.split.model.layers import (
    check_trainable,
    check_untied,
    frozen_hash,
    learns,
    load_stored,
    start_training,
)
from fslkit.split.model.learner import Flattener, Weights
from fslkit.split.placement import Placement, personal_tensors, tensors_of, weights_of


class Roles:
    """`halves` are cut where the client that holds most is. `cuts` names those that hold less."""

    is_vertical = needs_everyone = False  # the second: no step or score may lack a client

    def __init__(
        self, method: Method, name: str, halves: Halves, cuts: Mapping[str, int] = {}
    ) -> None:
        self.method, self.name, self.halves, self.settings = method, name, halves, halves.settings
        self._own_hooks = {hook for hook in HOOKS if defines(method, hook)}
        self.is_built_in, self.crosses = is_built_in(method), crosses(method)
        self.waits = inspect.isgeneratorfunction(method.client_step)
        self.in_flight = self.settings.in_flight if self.waits else 1
        self.is_joint = self.defines("joint_step")
        self.is_checked = not (self.is_built_in or method.training_only)
        if self.defines("adapt"):
            self._ask("adapt", halves)
            halves.measure()
        halves.rehearse()
        self._lay_out(cuts)
        with self.naming("its attributes"):
            self._check_attributes()
        self._check_settings()
        self.scorers = threading.local()  # each thread's copies of the layers, for evaluation
        self._hashes: dict[tuple[Placement, str], bytes] = {}

    def placement(self, client: str) -> Placement:
        return self.others[self.cuts[client]] if client in self.cuts else self.deepest

    def drawer(self, client: int) -> int:
        """The client whose number seeds this one's batches."""
        return client

    def defines(self, *hooks: str) -> bool:
        return not self._own_hooks.isdisjoint(hooks)

    def naming(self, hook: str) -> AbstractContextManager[None]:
        """Put the method and the hook into any error. A built-in method is never to blame."""
        return nullcontext() if self.is_built_in else blaming(f"Method {self.name!r}, {hook}")

    def declared_flops(self, placement: Placement) -> tuple[float, float]:
        with self.naming("flops"):
            return self.method.flops(placement.halves.cost, placement.held, placement.served)

    # Who shares what.

    def _lay_out(self, cuts: Mapping[str, int]) -> None:
        self.deepest = self._place(self.halves)
        self.held, self.served = self.deepest.held, self.deepest.served
        self.splits = "server" in self.served
        self.cuts: Mapping[str, int | str] = cuts if self.splits else {}
        self.others: dict[Any, Placement] = {
            cut: self._place(self.halves.at(cut)) for cut in sorted({*cuts.values()}) if self.splits
        }
        self.placements = [self.deepest, *self.others.values()]
        # The labels or the last layers are on the client, so only it can score the model.
        self.client_scores = not self.method.sends_labels or "server" in self.held
        self._share_out()

    def _place(self, halves: Halves) -> Placement:
        held, served = (self._layers(hook, halves) for hook in ("client_layers", "server_layers"))
        if "loss" in halves.model:  # it trains with the half that computes it
            (held if "server" in held else served)["loss"] = halves.model["loss"]
        with self.naming("its layers"):
            _check_layers(held, served, halves.model)
        return Placement(halves, held, served)

    def _share_out(self) -> None:
        """Whatever any client holds is averaged, unless it is personal."""
        method, placements = self.method, self.placements
        held = tensors_of(placement.held for placement in placements)
        every = list(dict.fromkeys(held + tensors_of([self.served])))
        for placement in self.others.values():
            if set(tensors_of([placement.held, placement.served])) != set(every):
                raise ValueError(
                    f"Setting cut: method {self.name} adds or changes layers at the cut, which "
                    "clients with different cuts cannot share. Give them all one cut."
                )
        layers = nn.ModuleDict({**self.served, **self.held, **self.halves.model})
        personal = personal_tensors(layers, personal_names(method, self.settings))
        own = every if method.server_per_client else held
        if method.sends_once:  # what clients hold stays as it is, and is nobody's to share
            fixed = set(held)
            own, personal = [tensor for tensor in own if tensor not in fixed], personal - fixed
        self.averaged = [tensor for tensor in own if tensor not in personal]
        if not method.averages:
            personal |= set(held)
        apart = {*own, *personal}
        common = [tensor for tensor in tensors_of([self.served]) if tensor not in apart]
        for placement in placements:
            placement.sort(self.averaged, personal, common)
        has_rounds = self.averaged or self.defines("upload", "average", "order", "broadcast")
        self.averages = method.averages and bool(has_rounds)
        in_model = personal.intersection(tensors_of([self.halves.model]))
        self.is_personal = bool(in_model) or not method.averages
        # A client's model is then more than what the server knows, so the client reports the rest.
        uses_state = self.defines("to_cut") or (self.crosses and not self.splits)
        self.clients_differ = self.is_personal or bool(personal) or uses_state

    def _ask(self, hook: str, halves: Halves) -> Any:
        """The hook may run the halves to learn their shapes, which must leave no trace."""
        put_back = Flattener(halves.model).buffers_as_they_are()
        with self.naming(hook):
            answer = getattr(self.method, hook)(halves.task)
        if hook != "adapt":
            put_back()
        return answer

    def _layers(self, hook: str, halves: Halves) -> nn.ModuleDict:
        answer = self._ask(hook, halves)
        with self.naming(hook):
            if not isinstance(answer, dict) or "loss" in answer:
                raise ValueError('return a dict of modules, with none called "loss".')
            layers = nn.ModuleDict(answer)
        for name in layers.keys() - MODEL:
            start_training(layers[name])
            if any("Dropout" in type(layer).__name__ for layer in layers[name].modules()):
                halves.is_random, halves.only_drops = True, False  # nobody has rehearsed these
        return layers

    # The initial weights, which both ends build from the seed.

    @cached_property
    def initial(self) -> Weights:
        return weights_of(self.averaged).to(self.halves.device)

    def initial_state(self, placement: Placement, half_only: bool = False) -> dict[str, Tensor]:
        """What a client needs whose torch drew other initial weights than the server's."""
        if half_only:
            return self.halves.stored(placement.held)
        return self.halves.stored(placement.halves.model) | added(placement.held).state_dict()

    def initial_hash(self, placement: Placement, half_only: bool) -> bytes:
        if (key := (placement, f"half only: {half_only}")) not in self._hashes:
            self._hashes[key] = short_hash(self.initial_state(placement, half_only))
        return self._hashes[key]

    def base_hash(self, placement: Placement) -> bytes:
        """Of what a client holds of a pretrained model. Nobody sends that, so it must agree."""
        if self.halves.is_pretrained and (placement, "base") not in self._hashes:
            held = {name: placement.held[name] for name in sorted(placement.held.keys() & MODEL)}
            self._hashes[placement, "base"] = frozen_hash(nn.ModuleDict(held))[-16:].encode()
        return self._hashes.get((placement, "base"), b"")

    def load_initial(self, state: dict[str, Tensor]) -> None:
        if self.halves.half_only:
            load_stored(self.held, state, self.halves.is_pretrained)
        else:
            self.halves.load_initial({k: v for k, v in state.items() if k.split(".")[0] in MODEL})
            added(self.held).load_state_dict(state, strict=False)
        self._hashes, self.scorers = {}, threading.local()
        vars(self).pop("initial", None)
        for placement in self.placements:
            placement.forget_initial()

    # What is refused.

    def _check_attributes(self) -> None:
        method = self.method
        for sentence in misspelt_hooks(type(method)):
            warnings.warn(f"Method {self.name!r}: {sentence}", stacklevel=1)
        if type(method.trips) is not int or method.trips < 1:
            raise ValueError(f"trips must be a whole number from 1 up, not {method.trips!r}.")
        if self.is_joint and (not self.waits or method.trips > 1 or method.server_per_client):
            raise ValueError(
                "joint_step needs a client_step that yields once, and no server_per_client."
            )
        if not method.averages and (self.defines("order") or method.server_per_client):
            raise ValueError("order and server_per_client act on rounds, so they need averages.")

    def _check_settings(self) -> None:
        settings, name, trips = self.settings, self.name, self.method.trips
        is_timed = settings.scheduler != "off" or settings.profiler
        refusals = {
            f"Setting in_flight needs steps of one trip, and those of method {name} take {trips}. "
            "Leave it at 1, or choose another method.": self.in_flight > 1 and trips > 1,
            "Setting in_flight cannot go with a scheduler or the profiler, which time one exchange "
            "at a time. Leave it at 1, or switch them off.": self.in_flight > 1 and is_timed,
            f"Setting cut: method {name} joins all clients' batches, so they need one cut. Give "
            "them that, or choose another method.": (
                self.is_joint and self.others and not self.is_vertical
            ),
            f"Setting local_updates repeats a step on one reply, and method {name} does not wait "
            "for just one. Leave it at 1, or choose splitfed.": (
                settings.local_updates > 1 and self.splits and (trips > 1 or not self.waits)
            ),
            f"Setting personal: method {name} puts all clients' batches through the same layers of "
            "the server. Name only layers that clients hold, or choose another method.": (
                self.is_joint and self.deepest.personal
            ),
            f"Setting buffer_size: under method {name} clients wait for one another. Leave it "
            "unset, or choose another method.": (
                settings.buffer_size and (self.is_joint or self.defines("order"))
            ),
            "Setting buffer_size counts uploads, and in this run nothing is averaged. Leave it "
            "unset.": settings.buffer_size and not self.averages,
            "Setting buffer_size ends every turn with an upload, so rho must be 1. For longer "
            "turns, raise local_steps or local_epochs.": settings.buffer_size and settings.rho > 1,
        }
        for sentence in filter(refusals.get, refusals):
            raise ValueError(sentence)


def personal_names(method: Method, settings: Any) -> list[str]:
    names = settings.personal or method.personal or []
    return [names] if isinstance(names, str) else list(names)


def added(layers: nn.ModuleDict) -> nn.ModuleDict:
    """Those that are the method's, and no part of the task's model."""
    return nn.ModuleDict({name: layers[name] for name in sorted(layers.keys() - MODEL)})


def _check_layers(held: nn.ModuleDict, served: nn.ModuleDict, model: nn.ModuleDict) -> None:
    found = {
        key for end in (held, served) for key in end.state_dict() if key.split(".")[0] in MODEL
    }
    has_both = "client" in held and ("server" in held or "server" in served)
    if not has_both or "client" in served or found != set(model.state_dict()):
        raise ValueError(
            'the clients must hold "client", and the layers "client" and "server" must make '
            "up the task's model. To change the model itself, define adapt."
        )
    for end in (held, served):
        if any(nn.parameter.is_lazy(parameter) for parameter in end.parameters()):
            raise ValueError("a lazy layer has no shape yet. Run task.example through it.")
        check_trainable(end)
    check_untied(held, served)
    if not (learns(held) or learns(served)):
        raise ValueError("The model has no parameter to train. Unfreeze a layer.")
