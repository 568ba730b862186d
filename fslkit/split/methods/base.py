"""What a method is: both ends of a step, and what happens around a round.

docs/own-method.md walks through it. The built-in methods beside this file use nothing else.
"""

import inspect
from collections.abc import Generator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from fslkit._support.messages import nearest
from fslkit.split.methods.ends import ClientEnd, End, ServerEnd
from fslkit.split.methods.messages import Message, Upload
from fslkit.split.model.cost import Cost
from fslkit.split.model.layers import learns
from fslkit.split.model.nests import Nest
from fslkit.split.model.task import Task

Layers = dict[str, nn.Module]
Exchanges = Generator[Message, Message, None]  # what a `client_step` with `yield` returns


class Method:
    """Subclass this, or a built-in method, and override what differs.

    Each client and the server get an instance of their own. What one keeps in its attributes
    goes into checkpoints. A keyword of `__init__` with a default is a setting of the run.

    >>> from fslkit.split import Message, Method, check_method
    >>> class Plain(Method):
    ...     def client_step(self, client, inputs, labels):
    ...         activation = client.half(inputs)
    ...         reply = yield Message(activation=activation, labels=labels)
    ...         client.backward(activation, reply["gradient"])
    ...         client.step()
    ...
    ...     def server_step(self, server, message):
    ...         server.loss(message["activation"], message["labels"]).backward()
    ...         server.step()
    ...         return Message(gradient=server.gradient_of(message["activation"]))
    >>> check_method(Plain).problems
    ()
    """

    trips = 1  # how often `client_step` yields
    averages = True  # the clients' layers are averaged every `rho` epochs
    server_per_client = False  # the server keeps layers for each client, averaged with theirs
    sends_labels = True  # false: they stay on the client, in evaluation and reports too
    sends_once = False  # true: clients never learn, and the server keeps what each example gave
    pools = False  # all data goes to one client
    personal: str | list[str] | None = None  # layers that are never averaged, unless the run says
    training_only = False  # true: what its steps do to the model is not meant for evaluation
    draws_randomness = True  # false: the method's own code does not, so clients need not take turns

    def __init_subclass__(cls) -> None:
        cls.draws_randomness = vars(cls).get("draws_randomness", True)  # never inherited

    # Before the run.

    def adapt(self, task: Task) -> None:
        """Change the model itself, by replacing `task.client`, `task.server` or `task.loss`."""

    def client_layers(self, task: Task) -> Layers:
        """What each client holds. "client" and "server" are the model; other names are yours."""
        return {"client": task.client}

    def server_layers(self, task: Task) -> Layers:
        """What the server holds. If both ends hold a "server", the client's comes last."""
        return {"server": task.server}

    def start_client(self, client: ClientEnd) -> None:
        """Set up a client's state."""

    def start_server(self, server: ServerEnd) -> None:
        """Set up the server's state."""

    # Crossing the cut: in training, in evaluation and in `predict` alike.

    def to_cut(self, client: ClientEnd, activation: Nest) -> Nest:
        """What a client makes of its half's activation. `client.half` returns this."""
        return activation

    def from_cut(self, server: End, activation: Nest) -> Nest:
        """What the server's half is given. `server.half` and `server.loss` begin with this."""
        return activation

    # A step.

    def client_step(self, client: ClientEnd, inputs: Any, labels: Tensor) -> Exchanges | None:
        """Train on one batch. `reply = yield Message(...)` sends, and waits for the server.

        Without `yield` the client never waits, and may `client.send` one message.
        """
        raise NotImplementedError("it is not defined")

    def server_step(self, server: ServerEnd, message: Message) -> Message | None:
        """Take one client's message, and return the reply if that client waits for one."""
        raise NotImplementedError("a client sent a message, and this is not defined")

    def joint_step(self, server: ServerEnd, messages: dict[str, Message]) -> dict[str, Message]:
        """If defined, this replaces `server_step`: every training client's message, by name.

        A vertical run always takes a joint step. This one hands `server_step` the combined
        activation with the labels, and gives each party its part of the gradient.
        """
        combined = server.combine({name: own["activation"] for name, own in messages.items()})
        whole = Message(activation=combined.detach().requires_grad_(), labels=server.labels)
        reply = self.server_step(server, whole) or Message()
        server.backward(combined, reply["gradient"])
        if "holder" in server.layers:  # the half of the party that has the labels
            server.step()
        return {
            name: Message(reply, gradient=server.gradient_of(own["activation"]))
            for name, own in messages.items()
        }

    # A round.

    def order(self, server: ServerEnd, clients: list[str]) -> list[list[str]]:
        """If defined, the round's turns. Each turn starts from the average of the one before."""
        return [clients]

    def broadcast(self, server: ServerEnd) -> Message:
        """What `server.client` is sent before its first step of a round, beside the weights."""
        return Message()

    def start_round(self, client: ClientEnd, message: Message) -> None:
        """The client has the round's weights, and `message` from `broadcast`."""

    def upload(self, client: ClientEnd) -> Message:
        """What a client sends for averaging, at the end of its round."""
        return Message(weights=client.weights())

    def average(self, server: ServerEnd, uploads: list[Upload]) -> Tensor:
        """The next global weights, as long as `server.global_weights`."""
        return server.apply_rule(uploads)

    # The virtual clock.

    def flops(self, cost: Cost, held: nn.ModuleDict, served: nn.ModuleDict) -> tuple[float, float]:
        """If defined, one example's arithmetic on the client and on the server, in training.

        It is billed in place of the passes that really ran. `cost` is that of a forward pass
        through each half. Here, any other layer costs as much for each weight as the server's half.
        """

        def weights(layers: nn.ModuleDict, *names: str) -> int:
            return sum(p.numel() for n in names if n in layers for p in layers[n].parameters())

        half = max(weights(held, "server") + weights(served, "server"), 1)
        rest = cost.passes * cost.server

        def beyond_the_cut(layers: nn.ModuleDict) -> float:
            if "server" in layers and not ("server" in held and "server" in served):
                return rest + rest * weights(layers, *layers.keys() - MODEL) / half
            return rest * weights(layers, *layers.keys() - {"client", "loss"}) / half

        passes = cost.passes if learns(held["client"]) and not self.sends_once else 1
        return passes * cost.client + beyond_the_cut(held), beyond_the_cut(served)


MODEL = {"client", "server", "loss"}  # the layers that the model file keeps


HOOKS = [name for name in vars(Method) if not name.startswith("_")]


def is_built_in(method: Method) -> bool:
    return type(method).__module__.startswith(f"{__package__}.")


def defines(method: Method, *hooks: str) -> bool:
    """Whether it has any of these hooks of its own."""
    return any(getattr(type(method), hook) is not getattr(Method, hook) for hook in hooks)


def crosses(method: Method) -> bool:
    return defines(method, "to_cut", "from_cut")


def misspelt_hooks(method: type[Method]) -> list[str]:
    """A sentence for each name that looks like a hook, and that the method's code never uses."""
    own = {name: value for kind in method.__mro__[-2::-1] for name, value in vars(kind).items()}
    functions = [f for kind in method.__mro__ for f in vars(kind).values() if inspect.isfunction(f)]
    used = {name for function in functions for name in _names_in(function.__code__)}
    found = []
    for name in sorted(own.keys() - {*HOOKS, *used}):
        close = nearest(name, HOOKS, 0.8)
        if not name.startswith("_") and (close or _takes_an_end(own[name])):
            advice = f"Did you mean {close}?" if close else "help(Method) lists the hooks."
            found.append(f"nothing uses its {name}. {advice}")
    return found


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return set(code.co_names).union(*inner)


def _takes_an_end(value: object) -> bool:
    is_function = inspect.isfunction(value)
    return is_function and value.__code__.co_varnames[1:2] in (("client",), ("server",))  # type: ignore[attr-defined]
