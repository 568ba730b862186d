"""A device: it holds the client's half of a hosted model, and sends only activations."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from fslkit.settings import Settings, names
from fslkit.split.evaluation import Path
from fslkit.split.hosting.host import packer
from fslkit.split.methods.splitfed import SplitFed
from fslkit.split.model.halves import own_copy
from fslkit.split.model.layers import Absent, frozen_hash, load_stored
from fslkit.split.model.nests import Nest
from fslkit.split.model.task import Task
from fslkit.split.placement import before_the_cut
from fslkit.split.plan import task_for_a_device
from fslkit.split.predicting import (
    Model,
    check_registered,
    snapshot_of,
    stored_method,
    stored_roles,
)
from fslkit.split.roles import Roles
from fslkit.split.stored import bare_task, shaped
from fslkit.split.transport.queries import Line
from fslkit.split.wire.encoding import FROM_THE_SERVER
from fslkit.split.wire.protocol import PROTOCOL, Query, Tree


def describe(line: Line) -> Tree:
    """The stream then ends, since building a model may take minutes."""
    description = line.ask(Query({"protocol": PROTOCOL})).state or {}
    line.hang_up()
    return description


class HostedModel(Model):
    """`settings` are those of the host's `description`, as far as a host may choose them."""

    def __init__(self, line: Line, description: Tree, settings: Settings) -> None:
        self.line, self.description, self.custom = line, description, description["custom"]
        self.settings, self.source = settings, f"The model at {line.connection.address}"
        self.set_up_bytes, self.chosen = sum(line.bytes.values()), dict[Any, Task]()
        check_registered(settings, self.source)
        self.method = description["method"] and stored_method(
            settings, description["method"], self.source
        )
        self.roles = self._with_hooks() if description["crossing"] else None
        self.task = own_copy(self.roles.halves.task) if self.roles else self._plain()
        self.task.server, self.task._was_served = Absent(), description["was_served"]

    def _plain(self) -> Task:
        """Of our models that are not pretrained, only the client's layers get any memory."""
        settings = self.settings
        task = None if self.method else task_for_a_device(settings, SplitFed())
        is_outline = not (task or self.method) and str(settings.task) in names.BUILT_IN["task"]
        with torch.device("meta") if is_outline else nullcontext():
            task = shaped(task or bare_task(settings), settings, self.description["cut_shape"])
            task.load_extras(self.description["extras"])
        if is_outline:
            task.client.to_empty(device="cpu")
        return task

    def _with_hooks(self) -> Roles:
        settings, cuts = self.settings, self.description["crossing"]["cuts"]
        task = None if cuts else task_for_a_device(settings, self.method[0])
        task = task or bare_task(settings)
        task.load_extras(self.description["extras"])
        return stored_roles(task, settings, self.method, cuts)

    def task_for(self, name: str, client: str | None) -> Task:
        """The host hears a name only where each client has a model of its own."""
        asked = (name, client) if self.description["is_personal"] else ("", None)
        if asked not in self.chosen:
            self.line.hang_up()
            self.chosen = {asked: self._fetch(*asked)}
        return self.chosen[asked]

    def _fetch(self, name: str, client: str | None) -> Task:
        before, task = sum(self.line.bytes.values()), copy.copy(self.task)
        asked = {"protocol": PROTOCOL, "model": self.description["model"]}
        sent = self.line.ask(Query(asked | {"name": name, "client": client})).state or {}
        self.set_up_bytes += sum(self.line.bytes.values()) - before
        self.packer = packer(self.description["codec"], FROM_THE_SERVER)
        if self.roles:
            task.client = _Call(self._path(self.roles, sent).activation)
        else:
            self._load(nn.ModuleDict({"client": task.client}), sent)
        task.server = _Call(lambda activation: self._ask("forward", activation))
        task._answer, task._owner = self._ask, sent["owner"]  # type: ignore[method-assign]
        return task

    def _load(self, half: nn.ModuleDict, sent: Tree) -> None:
        if self.task.base_model and frozen_hash(half) != sent["base"]:
            raise ValueError(
                f"This machine's copy of {self.task.base_model} has other weights than the host's. "
                "Give both the same version."
            )
        load_stored(half.eval(), sent["weights"], bool(self.task.base_model))

    def _path(self, roles: Roles, sent: Tree) -> Path:
        own = roles.placement(sent["client"])
        self._load(before_the_cut(own.held), sent)
        path = Path(roles, own, sent["client"], self.description["crossing"]["epoch"])
        path.with_client(snapshot_of(own.held, own.sent, own.kept, sent["method"]))
        return path

    def _ask(self, question: str, activation: Nest, labels: Any = None, **options: Any) -> Any:
        if labels is not None and self.task.server_needs_labels:
            raise ValueError(
                "This model's server reads labels, which stay here. Give inputs alone."
            )
        request = {"question": question, "activation": activation} | options
        query = Query(items=self.packer.pack("evaluation", request))
        with self.draws.paused():  # the host may be a thread of this process
            reply = self.line.ask(query)
        return self.packer.unpack("evaluation", reply.items)["answer"]


class _Call(nn.Module):
    """In place of a half."""

    def __init__(self, function: Callable[[Nest], Nest]) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: Nest, /) -> Nest:
        return self.function(values)
