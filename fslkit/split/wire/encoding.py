"""A method's messages as they travel: a flat list of items, through the codecs, and back."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslkit.split.methods.base import Method, crosses, is_built_in
from fslkit.split.methods.messages import Exact, Message
from fslkit.split.model.checks import Checks
from fslkit.split.model.halves import Halves
from fslkit.split.model.labels import pack_tensor, unpack_tensor
from fslkit.split.model.nests import mapped, on
from fslkit.split.model.randomness import largest_batch
from fslkit.split.wire.lanes import Lanes, lane_of
from fslkit.split.wire.protocol import Batch, Item

Values = dict[str, Any]  # a message, as its receiver decoded it
# Each route's kinds of lane: for a tensor whose name ends in "gradient", and for any other.
ROUTES = {"up": ("output gradient", "activation"), "down": ("gradient", "output")}
ROUTES |= {kind: (kind, kind) for kind in ("evaluation", "upload", "download")}
FROM_THE_SERVER = 2**27  # the most values that a client takes in one message
LONGER_INPUTS = 64  # an activation may hold this many times the values of the task's example
ALWAYS_ALLOWED = 2**24  # or this many values, unless its shape is known
MAX_ITEMS = 500  # in one message
MAX_DEPTH = 6
MAX_PATH = 200
_SCALARS = (type(None), bool, int, float, str, np.number, np.bool_)
_WHOLE = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


class Packer:
    """One end's codecs for one stream. It decodes at most `limit` values from one message."""

    def __init__(self, lanes: Lanes, limit: int) -> None:
        self.lanes, self.limit = lanes, limit

    def pack(self, route: str, message: Any) -> list[Item]:
        self._note_lengths(found := leaves(message))
        return [self._item(route, path, value) for path, value in found]

    def _note_lengths(self, found: list[tuple[str, Any]]) -> None:
        for path, value in found:
            if path == "activation/lengths" and isinstance(value, Tensor):
                self.lanes.lengths = value

    def _item(self, route: str, path: str, value: Any) -> Item:
        if not is_coded(value):
            return uncoded_item(path, value)
        data, shape = self.lanes.send(_lane(route, path), value.float())
        return Item(path, coded=data, shape=shape)

    def unpack(self, route: str, items: Sequence[Item]) -> Values:
        if len(items) > MAX_ITEMS or any(len(item.path) > MAX_PATH for item in items):
            raise ValueError("its message has too many values, or too long a name")
        found, left = [], self.limit
        for item in items:
            if item.coded is not None:
                value = self.lanes.receive(_lane(route, item.path), item.coded, item.shape, left)
                left -= value.numel()
            else:
                value = self._uncoded(item, left)
            found.append((item.path, value))
        self._note_lengths(found)
        return nested(found)

    def _uncoded(self, item: Item, left: int) -> Any:
        return uncoded_value(item)


class Encoder(Packer):
    """For a method's messages with one client, which may hold labels."""

    def __init__(
        self, halves: Halves, method: Method, client: int, limit: int, checks: Checks | None = None
    ) -> None:
        super().__init__(Lanes(halves.settings, client, checks), limit)
        self.halves, self.method = halves, method
        self._labels: tuple[Tensor, int, Tensor] | None = None

    def note_labels(self, on_device: Tensor, on_host: Tensor) -> None:
        """Of a step's batch. If the method sends them unchanged, they need not be read back."""
        self._labels = on_device, on_device._version, on_host

    def _on_host(self, labels: Tensor) -> Tensor:
        noted = self._labels
        is_unchanged = noted and labels is noted[0] and labels._version == noted[1]
        return noted[2] if noted and is_unchanged and noted[2].is_cpu else labels.cpu()

    def pack(self, route: str, message: Any) -> list[Item]:
        if self.halves.party and route in ("up", "evaluation") and isinstance(message, Mapping):
            # A party has none.
            message = {name: own for name, own in message.items() if name != "labels"}
        return super().pack(route, message)

    def _item(self, route: str, path: str, value: Any) -> Item:
        if path == "labels" and route in ("up", "evaluation") and isinstance(value, Tensor):
            if not self.method.sends_labels:
                raise ValueError("it sends labels, although its sends_labels is false.")
            return Item(
                path, labels=self.halves.task.pack_labels(self._on_host(value)), shape=[len(value)]
            )
        return super()._item(route, path, value)

    def _uncoded(self, item: Item, left: int) -> Any:
        if item.labels is not None and len(item.shape) == 1 and item.shape[0] <= left:
            return self.halves.task.unpack_labels(item.labels, item.shape[0])
        return uncoded_value(item)

    def pack_batch(self, route: str, message: Any, usual: str) -> Batch:
        """The tensor called `usual`, and an activation's labels, take the short fields."""
        items, batch = {item.path: item for item in self.pack(route, message)}, Batch()
        if usual in items and items[usual].coded is not None:
            batch.tensor, batch.shape = items[usual].coded, items.pop(usual).shape
            labels = items.get("labels", Item())
            if usual == "activation" and labels.labels and labels.shape == [len(message[usual])]:
                batch.labels = items.pop("labels").labels
        batch.items = list(items.values())
        return batch

    def unpack_batch(self, route: str, batch: Batch, usual: str) -> Values:
        short = [] if batch.tensor is None else [Item(usual, batch.tensor, shape=batch.shape)]
        values, is_ours = self.unpack(route, short + batch.items), is_built_in(self.method)
        if not isinstance(activation := values.get("activation"), Tensor):
            return values
        # Another method may reshape it.
        if is_ours or (route == "evaluation" and not crosses(self.method)):
            self._check_shape(activation)
        has_labels = is_ours and self.method.sends_labels and not self.halves.party
        if batch.labels or (has_labels and not batch.items):
            values["labels"] = self.halves.task.unpack_labels(batch.labels or b"", len(activation))
        return values

    def _check_shape(self, activation: Tensor) -> None:
        expected = tuple(self.halves.activation.shape[1:])
        most = max(largest_batch(self.halves.settings), self.halves.evaluation_size)
        if activation.ndim != 1 + len(expected) or len(activation) > most:
            raise ValueError(
                f"its activation has shape {tuple(activation.shape)}, not n x {expected}"
            )

    def as_message(self, values: Values) -> Message:
        """What a method is handed: on its device, and ready to take gradients."""
        device, message = self.halves.device, Message()
        for name, value in values.items():
            learns = name.endswith(("activation", "output"))
            message[name] = mapped(
                lambda t: on(device, t.detach()).requires_grad_(learns and t.is_floating_point()),  # noqa: B023
                value,
            )
        return message


def _lane(route: str, path: str) -> str:
    is_gradient = path.partition("/")[0].endswith("gradient")
    return lane_of(ROUTES[route][not is_gradient], path)


def leaves(message: Any) -> list[tuple[str, Any]]:
    if not isinstance(message, Mapping):
        raise TypeError(f"it sends a {type(message).__name__}. Send Message(name=value, ...).")
    found = list(_leaves(message, "", 0)) if message else []
    if len(found) > MAX_ITEMS:
        raise ValueError(f"its message has over {MAX_ITEMS} values. Join them into tensors.")
    return found


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH or len(path) > MAX_PATH:
        raise ValueError(f"{path[:MAX_PATH]!r} is nested over {MAX_DEPTH} deep, or is too long.")
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            if not isinstance(key, str) or key[:1] in "#" or "/" in key:
                raise TypeError(f"{key!r} cannot name a value. Use a word, with no / or #.")
            yield from _leaves(inner, f"{path}/{key}" if path else key, depth + 1)
    elif isinstance(value, tuple | list) and not all(isinstance(v, _SCALARS) for v in value):
        for place, inner in enumerate(value):
            yield from _leaves(inner, f"{path}/#{place}", depth + 1)
    else:
        yield path, value


def nested(found: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The inverse of `leaves`. Lists come back as tuples."""
    root: dict[str, Any] = {}
    for path, value in found:
        *outer, last = path.split("/")
        node = root
        for key in outer:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or last in node or len(outer) >= MAX_DEPTH:
            raise ValueError("its message is malformed")
        node[last] = value
    return {name: _with_tuples(value) for name, value in root.items()}


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    inner = {key: _with_tuples(value) for key, value in node.items()}
    return tuple(inner.values()) if "#0" in inner else inner


def is_coded(value: Any) -> bool:
    """Whether it goes through a codec. A lone number or an empty tensor has nothing to gain."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_floating_point() and value.ndim > 0 and value.numel() > 0


def uncoded_item(path: str, value: Any) -> Item:
    value = value.tensor if isinstance(value, Exact) else value
    try:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            if value.is_floating_point() or value.dtype in _WHOLE:
                return Item(path=path, exact=pack_tensor(value.reshape(1, *value.shape)))
        elif isinstance(value, (*_SCALARS, tuple, list, dict)):
            text = json.dumps(value, allow_nan=False, separators=",:", default=np.generic.item)  # type: ignore[arg-type]
            return Item(path=path, json=text.encode())
    except ValueError:
        raise ValueError(f"{path!r} holds NaN or infinity, which cannot be sent.") from None
    kind = (
        f"{value.dtype} {value.layout} tensor"
        if isinstance(value, Tensor)
        else type(value).__name__
    )
    raise TypeError(
        f"{path!r} is a {kind}, which cannot be sent. "
        "Send dense tensors, numbers, text, or tuples and dicts of those."
    )


def uncoded_value(item: Item) -> Any:
    try:
        if item.exact is not None:
            return unpack_tensor(item.exact, 1, may_be_empty=True)[0]
        value = json.loads(item.json or b"")
        parts = value if isinstance(value, list) else [] if value == {} else [value]
        if all(
            isinstance(v, _SCALARS) and (type(v) is not float or math.isfinite(v)) for v in parts
        ):
            return tuple(value) if isinstance(value, list) else value
    except (ValueError, RecursionError, RuntimeError):
        pass
    raise ValueError(f"its {item.path[:MAX_PATH]!r} is malformed")
