"""The `client` and the `server` that a method's code is handed."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fslkit.split.methods.crossing import Crossing
from fslkit.split.methods.messages import Message, Upload
from fslkit.split.model.checks import Checks, Number
from fslkit.split.model.cost import Work
from fslkit.split.model.halves import Halves
from fslkit.split.model.learner import Learner, Weights, base_rate, rate_factor
from fslkit.split.model.nests import Nest, as_float32, call, mapped

BAD_LOSS = "the loss is NaN or infinite. Check the data, or lower the rates."


class End:
    """What both ends have: `layers`, their trainable `parameters`, `settings`, `task`, `device`,
    the `epoch`, which counts from 1, and `training`, which is false in an evaluation."""

    _work: Work
    _checks = Checks()

    def __init__(self, halves: Halves, method: Any, learner: Learner, epoch: int) -> None:
        self.layers, self.parameters, self.epoch = learner.layers, learner.parameters, epoch
        self.settings, self.task, self.device = halves.settings, halves.task, halves.device
        self.training = True
        self._halves, self._method, self._learner = halves, method, learner
        self._crossing: Crossing | None = None  # in a step that is being checked
        self._columns: dict[str, Number] = {}  # for this step's row of the log
        self._losses = 0
        self._stepped = self._has_learnt = False  # the weights have changed; by the optimiser

    def weights(self) -> Tensor:
        """A copy of `parameters`, as one vector. A client's personal layers are left out."""
        return self._learner.averaged.read_vector().to(self.device)

    def set_weights(self, vector: Tensor) -> None:
        """Overwrite what `weights` gives. The optimiser keeps its state."""
        self._stepped = True
        self._learner.averaged.write_vector(vector)

    def learning_rate(self, layer: str = "client") -> float:
        """This epoch's rate: from `client_lr` for "client", and `server_lr` for other layers."""
        return base_rate(self.settings, layer) * rate_factor(self.settings, self.epoch)

    def learning_rates(self) -> Tensor:
        """This epoch's rate for each value of `weights()`."""
        factor = rate_factor(self.settings, self.epoch)
        return self._learner.base_rates.to(self.device) * factor

    def backward(self, values: Nest, gradient: Nest) -> None:
        """Back-propagate the `gradient` that the other end found for `values`, if there is one."""
        pairs: list[tuple[Tensor, Tensor]] = []
        if gradient is not None:
            mapped(lambda *pair: pairs.append(pair), values, gradient)
        # A batch may have passed no trainable layer.
        if learning := [pair for pair in pairs if pair[0].requires_grad and pair[1] is not None]:
            tensors, gradients = zip(*learning, strict=True)
            torch.autograd.backward(tensors, gradients)

    def gradient_of(self, values: Nest, scale: float = 1) -> Nest:
        """What `backward` has left at received `values`, in their shape, times `scale`."""

        def gradient(tensor: Tensor) -> Tensor | None:
            if not tensor.is_floating_point():
                return None
            if not tensor.requires_grad or not (tensor.is_leaf or tensor.retains_grad):
                raise ValueError(
                    "gradient_of takes a tensor as it was received. Unless its name ends in "
                    "activation or output, call requires_grad_() on it before using it"
                )
            if tensor.grad is None:
                return torch.zeros_like(tensor)
            return tensor.grad if scale == 1 else tensor.grad * scale

        return mapped(gradient, values)

    def log(self, **numbers: Any) -> None:
        """Add columns to this step's row of `run.steps`. `Loss` is also the history's loss."""
        for name, number in numbers.items():
            is_unread = isinstance(number, Tensor) and number.numel() == 1
            self._columns[name] = (
                number.detach().reshape(()).clone() if is_unread else float(number)
            )

    def _take_loss(
        self, outputs: Any, labels: Tensor | None, loss: Tensor, through: str, complaint: str
    ) -> Tensor:
        """Check a loss, and log it if it is the model's own. Several in a step give their mean."""
        value = loss.detach().reshape(()).clone()  # the step may yet change it in place
        self._checks.require(value, complaint)
        if through != "server":
            return loss
        self._losses += 1
        row: dict[str, Number] = {"Loss": value}
        if labels is not None:
            row = self.task.log_columns(mapped(Tensor.detach, outputs), labels) | row
        if self._losses > 1:
            before = row | self._columns
            row = {name: _mean(before[name], row[name], self._losses) for name in row}
        self._columns |= row
        return loss

    def _take_columns(self) -> dict[str, Number]:
        columns, self._columns, self._losses = self._columns, {}, 0
        return columns

    def _from_cut(self, activation: Nest) -> Nest:
        if self._crossing:
            self._crossing.use(activation)
        return self._method.from_cut(self, activation)

    def _step(self, anchor: Weights | None = None) -> None:
        if self._crossing:
            self._crossing.check_step(self.layers)
        self._stepped = self._has_learnt = True
        self._learner.step(self.epoch, anchor)

    def _autocast(self) -> AbstractContextManager[object]:
        return self._halves.autocast() if self.training else nullcontext()

    def _holding(self, name: str) -> nn.Module:
        if name not in self.layers:
            raise ValueError(f"this end holds no layer {name!r}, only {list(self.layers)}")
        return self.layers[name]


def _mean(before: Number, latest: Number, count: int) -> Number:
    """Of so many values, from the mean of all but the latest. Equal infinities stay as they are."""
    mean, is_same = before + (latest - before) / count, latest == before
    if isinstance(is_same, Tensor):
        return torch.where(is_same, latest, mean)
    return latest if is_same else mean


class ClientEnd(End):
    """One client. It also has a `name`, a count of training `examples`, the number of `steps`
    before this one, and `global_weights`, the vector that it last received."""

    def __init__(
        self,
        halves: Halves,
        method: Any,
        learner: Learner,
        epoch: int,
        name: str,
        examples: int,
        base: Weights,
    ) -> None:
        super().__init__(halves, method, learner, epoch)
        self.name, self.examples, self.steps, self._base = name, examples, 0, base
        self._forward_draws: AbstractContextManager[None] = nullcontext()
        self._loss_draws: AbstractContextManager[None] = nullcontext()
        self._send: Callable[[Message], None] = _cannot_send
        self._is_whole = False  # it holds the server's half too
        self._hides_labels = False

    @property
    def global_weights(self) -> Tensor:
        return self._base.vector.to(self.device, copy=True)

    def half(self, inputs: Nest) -> Nest:
        """The activation at the cut: what the client's layers give, through `to_cut`."""
        if self._crossing:
            self._crossing.begin()
        with self._forward_draws, self._autocast():
            activation = as_float32(self._halves.run_client(self.layers["client"], inputs))
        activation = self._method.to_cut(self, activation)
        if self._crossing:
            self._crossing.allow(activation)
        return activation

    def loss(self, activation: Nest, labels: Tensor, through: str = "server") -> Tensor:
        """The task's loss after a layer that this client holds. Only the model's own is logged."""
        self._holding(through)
        if through == "server" and self._is_whole:
            activation = self._from_cut(activation)
        with self._loss_draws:
            outputs, loss = self._halves.finish_pass(self.layers, through, activation, labels)
        shown = None if self._hides_labels else labels
        return self._take_loss(outputs, shown, loss, through, BAD_LOSS)

    def send(self, message: Message) -> None:
        """Send without waiting. An epoch's messages travel together, at its end."""
        self._send(message)

    def step(self) -> None:
        """Clip the gradients, let the optimiser apply them, and clear them."""
        self._step(anchor=self._base)


def _cannot_send(message: Message) -> None:
    raise ValueError("client.send works only in a client_step that has no yield")


class ServerEnd(End):
    """The server. It also has the names of all `clients`; the `client` whom it is serving, if
    just one; and which `trip` of that client's step this is, from 1. In a vertical step it has the
    rows' `labels`."""

    labels: Tensor

    def __init__(
        self,
        halves: Halves,
        method: Any,
        learner: Learner,
        epoch: int,
        clients: Mapping[str, int],  # with the training examples that each holds
        global_weights: Tensor,
    ) -> None:
        super().__init__(halves, method, learner, epoch)
        self.client: str | None = None
        self.trip = 1
        self._clients, self._global_weights = clients, global_weights
        self._rule: Callable[[list[Upload]], Tensor] | None = None

    @property
    def clients(self) -> list[str]:
        return list(self._clients)

    @property
    def global_weights(self) -> Tensor:
        """All averaged layers as one vector: the clients', then any of `server_per_client`."""
        return self._global_weights.to(self.device, copy=True)

    def combine(self, activations: Mapping[str, Tensor]) -> Tensor:
        """In a vertical step: the parties' activations as one, with the label holder's own."""
        raise ValueError("server.combine works only in a vertical run's joint_step")

    def half(self, activation: Nest) -> Nest:
        """What the server's layers make of an activation, after `from_cut`."""
        copied = mapped(Tensor.clone, self._from_cut(activation))
        with self._autocast(), self._halves.allowing_one(self._holding("server"), copied):
            return as_float32(call(self.layers["server"], copied))

    def loss(self, activation: Nest, labels: Tensor, through: str = "server") -> Tensor:
        """The task's loss after a layer that the server holds. Only the model's own is logged."""
        self._holding(through)
        if through == "server":
            activation = self._from_cut(activation)
        outputs, loss = self._halves.finish_pass(self.layers, through, activation, labels)
        return self._take_loss(
            outputs, labels, loss, through, "its batch gives a NaN or infinite loss"
        )

    def step(self) -> None:
        """Let the optimiser apply the gradients, and clear them."""
        if sums := [p.grad.sum() for p in self.parameters if p.grad is not None]:
            self._checks.require(
                torch.stack(sums).sum(), "its batch gives a NaN or infinite gradient"
            )
        self._step()

    def shares(self, trained: dict[str, int] | None = None) -> dict[str, float]:
        """How much each client counts, under the run's `weighting`. The shares sum to 1.

        `trained` names some clients, with the examples that each trained on. Unset, it is all
        clients after a whole round.
        """
        if trained is None:
            held = self._clients
            trained = dict(held) if self.settings.local_epochs else dict.fromkeys(held, 1)
        return dict(zip(trained, self._shares(list(trained.items())), strict=True))

    def _shares(self, trained: list[tuple[str, int]]) -> list[float]:
        """In an asynchronous round a client may come twice."""
        counts = [
            {"steps": examples, "data": self._clients[name], "equal": 1}[self.settings.weighting]
            for name, examples in trained
        ]
        total = sum(counts)
        return [count / total for count in counts]

    def apply_rule(self, uploads: list[Upload]) -> Tensor:
        """The run's `averaging` rule on the uploads' "weights", with their `shares`.

        A stale upload counts less, and a round that lacks some clients moves the weights less.
        """
        if self._rule is None:
            raise ValueError("apply_rule works only in average")
        return self._rule(uploads).to(self.device)
