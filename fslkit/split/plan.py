"""What server and clients each work out for themselves from the settings."""

import copy
import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fslkit._support.messages import blame, blaming, unknown
from fslkit.settings import Settings, names
from fslkit.settings.own import build, declared_by, is_one_cut
from fslkit.split.client import Client
from fslkit.split.methods.base import Method
from fslkit.split.methods.whole import FedAvg, Local
from fslkit.split.model.examples import fetch, size
from fslkit.split.model.halves import Halves
from fslkit.split.model.layers import has_absent
from fslkit.split.model.parties import Parties
from fslkit.split.model.partitions import client_data
from fslkit.split.model.randomness import Draws
from fslkit.split.model.task import ClientData, Task
from fslkit.split.privacy.accounting import delta_for, warn_of_delta
from fslkit.split.privacy.dp_sgd import PrivateSteps, PrivateTraining
from fslkit.split.privacy.terms import Terms
from fslkit.split.roles import Roles, personal_names
from fslkit.split.sending_once import (
    OnceClient,
    OnceSteps,
    OnceTraining,
    OnceValidation,
    check_sending_once,
)
from fslkit.split.server import Server
from fslkit.split.state import pack_tree
from fslkit.split.steps import Steps
from fslkit.split.training import Member, Training
from fslkit.split.vertical.data import whole_data
from fslkit.split.vertical.roles import VerticalRoles, apart, check_settings, under_settings
from fslkit.split.vertical.steps import VerticalSteps
from fslkit.split.vertical.validation import VerticalValidation
from fslkit.split.wire.lanes import KINDS, Lanes

MAX_DEFAULT_THREADS = 8
MAX_THREADS = 1024  # where the system refuses a thread, torch aborts the process
CROWD, CROWD_OF_LARGE = 200, 10  # clients that train at once, beyond which none keeps its graph


@dataclass
class Plan:
    """A run that is ready to start. It makes the server and the clients."""

    settings: Settings  # as they were asked for; those of `roles` allow for the data
    roles: Roles
    clients: dict[str, ClientData]
    privacy: Terms | None = None
    training: type[Training] = Training

    @property
    def task(self) -> Task:
        return self.roles.halves.task

    def make_server(self, limit: int) -> Server:
        if self.roles.is_vertical:
            return Server(self.roles, limit, VerticalSteps, VerticalValidation)
        if self.roles.method.sends_once:
            return Server(self.roles, limit, OnceSteps, OnceValidation)
        return Server(
            self.roles, limit, partial(PrivateSteps, self.privacy) if self.privacy else Steps
        )

    def make_client(self, index: int, name: str, **facts: Any) -> Client:
        """`facts` are those of a `Member` that has joined a server."""
        facts = {"clients": len(self.clients), "is_crowded": self._is_crowded()} | facts
        own = self.roles, Member(index, name, **facts), self.clients[name]
        if self.roles.method.sends_once:
            return OnceClient(*own, OnceTraining)
        return Client(
            *own, partial(PrivateTraining, self.privacy) if self.privacy else self.training
        )

    def _is_crowded(self) -> bool:
        """Only of our own steps is it known that a forward pass can simply be run again."""
        roles, most = self.roles, CROWD_OF_LARGE if self.task.is_too_large_for_clients else CROWD
        at_once = min(len(self.clients), self.settings.clients_per_round or math.inf)
        return at_once > most and roles.is_built_in and roles.waits and roles.in_flight == 1

    def warn_of_delta(self) -> None:
        if self.privacy and self.settings.dp_delta:
            sizes = {name: size(data.train) for name, data in self.clients.items()}
            warn_of_delta(self.settings.dp_delta, sizes)


def make_plan(
    settings: Settings, joined: bool = False, served: bool = False, task: Task | None = None
) -> Plan:
    """`task` is given where the ends had to meet before they could build it."""
    for kind in KINDS:  # a misspelt codec should fail before the data is read
        Lanes(settings, 0).build(kind)
    method, name = build_method(settings)
    if settings.clients_per_round and not method.averages:
        raise ValueError(f"Method {name} has no rounds. Leave clients_per_round unset.")
    task = under_settings(task, settings) if task else None
    task = task or (joined and task_for_a_device(settings, method)) or build_task(settings)
    settings = settings.model_copy(update=task.decided)
    if isinstance(task.client, Parties):
        return _vertical_plan(task, settings, method, name)
    clients = client_data(
        task, settings, method.pools, joined, bool(personal_names(method, settings))
    )
    cuts = (
        {} if method.pools or joined else _lesser_cuts(settings, None if served else list(clients))
    )
    if cuts:
        task._other_cuts = {cut: task.halves_at(cut) for cut in sorted(set(cuts.values()))}
    effective = (
        _pooled(settings, settings.clients or len(task.clients)) if method.pools else settings
    )
    if settings.dp_epsilon and not (joined or served):
        # The model holds all clients' examples. A joined client can only go by its own.
        delta = delta_for(settings.dp_delta, sum(size(data.train) for data in clients.values()))
        effective = effective.model_copy(update={"dp_delta": delta})
    with Draws(settings.seed, "example"):
        halves = Halves(task, effective, [data.train for data in clients.values()])
        roles = Roles(method, name, halves, cuts)
        if method.sends_once:
            check_sending_once(roles)
        return Plan(settings, roles, clients, Terms(roles) if settings.dp_epsilon else None)


def _vertical_plan(task: Task, settings: Settings, method: Method, name: str) -> Plan:
    check_settings(task, settings)
    if method.sends_once:
        raise ValueError(f"Method {name} cannot go with a vertical run. Choose splitfed.")
    if isinstance(method, Local):  # or `central`: an ordinary run of the whole model
        clients = apart(task, settings, method.pools)
        effective = _pooled(settings, 1) if method.pools else settings
        with Draws(settings.seed, "example"):
            halves = Halves(task, effective, [data.train for data in clients.values()])
            return Plan(settings, Roles(method, name, halves), clients)
    whole = whole_data(task, settings)
    with Draws(settings.seed, "example"):
        try:
            halves = Halves(task, settings, [whole.train])
        except RuntimeError as error:  # torch's own words name no party
            blame(error, f"The halves of {list(task.halves)}, joined by {settings.combine}")
            raise
        roles = VerticalRoles(method, name, halves, whole)
    if settings.clients not in (None, len(roles.shares), len(task.halves)):
        raise ValueError(
            f"Setting clients={settings.clients}: the parties are {', '.join(task.halves)}. "
            "Leave it unset."
        )
    return Plan(settings, roles, roles.shares)


def given_cuts(settings: Settings) -> list[int]:
    """The cuts, where each client has its own, unless the task declares that it takes them all."""
    cut, declared = settings.cut, declared_by(dict(settings)).get("cut")
    if not isinstance(cut, list | dict) or (declared and not is_one_cut(declared)):
        return []
    return list(cut.values() if isinstance(cut, dict) else cut)


def _lesser_cuts(settings: Settings, names: list[str] | None) -> dict[str, int]:
    """By name, those of the clients that hold less than the most. A server has no `names` yet."""
    if not (cuts := given_cuts(settings)):
        return {}
    named = list(settings.cut) if isinstance(settings.cut, dict) else names
    if named is None:
        raise ValueError(
            "Setting cut: clients join in any order, so a server needs their cuts by name, as in "
            '{"ann": 1, "bob": 3}.'
        )
    for name in set(named) - set(names or named):
        raise ValueError("Setting cut: " + unknown("client", name, names or ()))
    if len(cuts) != (count := len(names) if names else settings.clients):
        raise ValueError(
            f"Setting cut has {len(cuts)} cuts for {count} clients. Give one for each."
        )
    if settings.bottleneck and len(set(cuts)) > 1:
        raise ValueError("Setting bottleneck is one layer for all clients, so they need one cut.")
    return {name: cut for name, cut in zip(named, cuts, strict=True) if cut < max(cuts)}


def thread_count(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (settings.threads or 0) > MAX_THREADS:
        raise ValueError(
            f"Setting threads={settings.threads}: the limit is {MAX_THREADS}. "
            f"This machine has {cores} cores, and more threads than that gain nothing."
        )
    return settings.threads or min(cores or 1, MAX_DEFAULT_THREADS)


def cores_of_a_client(plan: Plan) -> int:
    """This count shapes the sums' rounding, so no engine may change it."""
    at_once = 1 if plan.roles.is_vertical else len(plan.clients)
    return max(1, thread_count(plan.settings) // at_once)


def take_cores(plan: Plan) -> None:
    """For a clients' thread."""
    torch.get_num_threads()  # torch would otherwise reset it at this thread's first use
    torch.set_num_threads(cores_of_a_client(plan))


def build_task(settings: Settings) -> Task:
    """With a cut for each client, it is cut where the client that holds most is."""
    cuts = given_cuts(settings)
    with Draws(settings.seed, "task"):
        task, _ = build(
            "task", settings.model_copy(update={"cut": max(cuts)}) if cuts else settings
        )
    if not isinstance(task, Task):
        raise TypeError(f"The task's function returned {type(task).__name__}, not a Task.")
    if cuts and isinstance(task.client, Parties):
        check_settings(task, settings)
    if cuts and str(settings.task) not in names.BUILT_IN["task"]:  # ours read the setting
        task, first = copy.copy(task), task.client
        task.client, task.server = task.halves_at(max(cuts))
        is_same = set(first.parameters()) == set(task.client.parameters())
        if "cut" in declared_by(dict(settings)) and not is_same:
            raise ValueError(
                "Setting cut: this task's own cut does not count layers as Task.cut does. For a "
                "cut for each client, give the Task a halves_at method."
            )
    return under_settings(task, settings)


def task_for_a_device(settings: Settings, method: Method) -> Task | None:
    """The task without the server's layers, unless the method has a client hold or change them."""
    builder = names.device_task(settings.task)
    if builder is None or isinstance(method, FedAvg) or type(method).adapt is not Method.adapt:
        return None
    with Draws(settings.seed, "task"):
        task = builder(settings)
        try:
            held = copy.deepcopy(method).client_layers(task)
        except Exception:  # it reaches into the server's layers; any other slip will come again
            return None
    return None if has_absent(nn.ModuleDict(held)) else task


def build_method(settings: Settings) -> tuple[Method, str]:
    """An instance that nobody else holds, and the name by which errors call it."""
    with Draws(settings.seed, "method"):
        method, _ = build("method", settings)
    if not isinstance(method, Method):
        raise ValueError("Setting method takes a name, or a subclass of fslkit.split.Method.")
    name = settings.method if isinstance(settings.method, str) else type(method).__name__
    with blaming(f"Method {name!r}, whose attributes each end needs a copy of"):
        return copy.deepcopy(method), name


def _pooled(settings: Settings, clients: int) -> Settings:
    """One client trains and validates on as many examples as all of them would."""
    pooled: dict[str, object] = {
        name: getattr(settings, name) * clients for name in ("local_steps", "validation_windows")
    }
    for name in ("link", "client_gflops"):
        if isinstance(getattr(settings, name), Mapping | list):  # their clients are gone
            pooled[name] = Settings.model_fields[name].default
    return settings.model_copy(update=pooled)


def fingerprint(halves: Halves, data: ClientData) -> str:
    """A hash of the sizes and of a spread of examples: reading all of them could take long."""
    digest = hashlib.sha256()
    for dataset in (data.train, data.validation, data.test):
        digest.update(str(count := size(dataset)).encode())
        if count:
            spread = np.unique(np.linspace(0, count - 1, halves.evaluation_size).astype(int))
            with halves.randomness("fingerprint"):
                digest.update(pack_tree(fetch(halves.task, dataset, spread)))
    return digest.hexdigest()
