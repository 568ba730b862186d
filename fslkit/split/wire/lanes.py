"""One end's codecs for one client, and weights through them. Both ends keep theirs in step.

A lane is one stream of tensors. The usual tensor of each kind has the kind's own name as its
lane, and any other has "KIND|PATH".
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fslkit.compression import Codec, make_codec
from fslkit.compression.basic import Selector
from fslkit.compression.names import REGISTERED
from fslkit.compression.per_example import PerExample
from fslkit.compression.stage import Stage
from fslkit.settings import Settings
from fslkit.split.model.checks import Checks
from fslkit.split.model.learner import Flattener, Weights
from fslkit.split.model.randomness import Batches, derive
from fslkit.split.wire.protocol import Codecs, Payload, Update

# Each kind of lane: the setting that names its codec, and the name of its usual tensor.
KINDS = {
    "activation": ("codec", "activation"),  # to the server
    "gradient": ("gradient_codec", "gradient"),
    "output": ("codec", "output"),  # to the client
    "output gradient": ("gradient_codec", "output_gradient"),
    "evaluation": ("evaluation_codec", "activation"),
    "upload": ("sync_codec", None),
    "download": ("sync_codec", None),
}
ANSWERS = {"gradient": "activation", "output gradient": "output"}
MAX_LANES = 1000
T = TypeVar("T")
Sent = dict[str, tuple[tuple[int, ...], list[Any]]]  # by lane: a shape, and what top-k chose


@dataclass
class SavedLanes:
    chosen: dict[str, str]
    restarts: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    codecs: dict[str, Any]


def lane_of(kind: str, path: str) -> str:
    return kind if path == KINDS[kind][1] else f"{kind}|{path}"


def partner_of(lane: str) -> str | None:
    """The lane whose tensor a gradient answers. They share a shape, and a top-k mask."""
    kind, _, path = lane.partition("|")
    if kind not in ANSWERS or not path:
        return ANSWERS.get(kind)
    name, slash, rest = path.partition("/")
    name = name.removesuffix("gradient").removesuffix("_") or ANSWERS[kind]
    return lane_of(ANSWERS[kind], name + slash + rest)


def _stages(codec: Codec, kind: type[T]) -> list[T]:
    stages = codec.stages() if isinstance(codec, Stage) else []
    return [stage for stage in stages if isinstance(stage, kind)]


def _selectors(codec: Codec) -> list[Selector]:
    return _stages(codec, Selector)


def is_per_example(spec: Any) -> bool:
    if isinstance(spec, str):
        if spec not in REGISTERED:  # whose names may stand for whole chains
            return "per_example" in spec
        spec = make_codec(spec)
    return bool(_stages(spec, PerExample))


class Lanes:
    def __init__(self, settings: Settings, client: int, checks: Checks | None = None) -> None:
        self.settings, self.client, self.checks = settings, client, checks or Checks()
        self.chosen: dict[str, str] = {}  # by a scheduler, in place of the settings
        self.restarts = dict.fromkeys(KINDS, 0)  # each restart draws new randomness
        self.codecs: dict[str, Codec] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        # For `per_example`: the step that is crossing, and its texts' lengths if it has such.
        self.step: tuple[Batches, int] | None = None
        self.lengths: Tensor | None = None

    def spec(self, setting: str) -> Any:
        if setting == "evaluation_codec":  # the receiver holds nothing of those examples
            return "float32" if is_per_example(self.spec("codec")) else self.spec("codec")
        spec = self.chosen.get(setting) or getattr(self.settings, setting)
        return self.spec("codec") if spec is None else spec

    def name(self, setting: str) -> str:
        spec = self.spec(setting)
        return spec if isinstance(spec, str) else getattr(spec, "name", type(spec).__name__)

    def build(self, lane: str) -> Codec:
        kind, partner = lane.partition("|")[0], partner_of(lane)
        # Downloads share a seed, so that clients in the same round receive the same weights.
        client = -1 if kind == "download" else self.client
        codec = make_codec(
            self.spec(KINDS[kind][0]),
            seed=derive(self.settings.seed, client, lane, self.restarts[kind]),
            topk_ratio=self.settings.topk_ratio,
            partner=self[partner] if partner else None,
            # The server knows what a client holds, so a download's error is never forgotten.
            feedback=kind not in ("download", "evaluation"),
            training=kind != "evaluation",
        )
        for stage in _stages(codec, PerExample):
            if KINDS[kind][0] == "sync_codec":
                raise ValueError("Setting sync_codec: weights have no examples. Use feedback.")
            stage.examples = self._examples
        return codec

    def _examples(self) -> tuple[np.ndarray, np.ndarray | None]:
        assert self.step is not None
        batches, step = self.step
        return batches.indices(step), None if self.lengths is None else self.lengths.cpu().numpy()

    def __getitem__(self, lane: str) -> Codec:
        """The lane's codec. "echo LANE" is a receiver with which a sender reads its own bytes."""
        if lane not in self.codecs:
            if max(len(self.codecs), len(self.shapes)) >= MAX_LANES:
                raise ValueError(f"its tensors have had over {MAX_LANES} names. Use the same again")
            self.codecs[lane] = self.build(lane.removeprefix("echo "))
        return self.codecs[lane]

    def switch(self, names: Codecs) -> None:
        chosen = {setting: name for setting, name in vars(names).items() if name}
        stale = {setting for setting, name in chosen.items() if name != self.spec(setting)}
        self.chosen |= chosen
        if stale & {"codec", "gradient_codec"}:  # partners restart together
            stale |= {"codec", "gradient_codec", "evaluation_codec"}
        for kind, (setting, _) in KINDS.items():
            if setting in stale:
                self.restart(kind)

    def restart(self, kind: str) -> None:
        self.restarts[kind] += 1
        for lane in list(self.codecs):
            if lane.removeprefix("echo ").partition("|")[0] == kind:
                del self.codecs[lane]

    def start_at(self, kind: str, number: int) -> None:
        """Forget all, so that what comes next can be read alone, at any time, given `number`."""
        self.restart(kind)
        self.restarts[kind], self.shapes = number, {}

    def expected_shape(self, lane: str) -> tuple[int, ...]:
        return self.shapes.get(partner_of(lane) or lane) or self.shapes.get(lane, ())

    def send(self, lane: str, tensor: Tensor) -> tuple[Payload, list[int]]:
        """What travels, and its shape unless the other end expects that one."""
        data, shape = self._encode(lane, tensor.detach()), tuple(tensor.shape)
        is_expected, self.shapes[lane] = self.expected_shape(lane) == shape, shape
        # With steps in flight, the server may have sent later outputs than the client has seen.
        may_differ = self.settings.in_flight > 1 and lane.startswith("output gradient")
        return data, [] if is_expected and not may_differ else list(shape)

    def _encode(self, lane: str, tensor: Tensor) -> Payload:
        """float32 changes no value, so a copy of the tensor stands for its bytes."""
        if self.spec(KINDS[lane.partition("|")[0]][0]) != "float32":
            return self[lane].encode(tensor)
        # In a simulated step, the receiver's check of any other tensor is enough.
        if lane.startswith("gradient") or not self.checks.place:
            what = lane.rpartition("|")[2]
            self.checks.require(tensor.sum(), f"the {what} holds NaN or infinity")
        return tensor.clone(memory_format=torch.contiguous_format)

    def receive(self, lane: str, data: Payload, shape: Sequence[int], max_values: int) -> Tensor:
        shape, what = tuple(shape) or self.expected_shape(lane), lane.rpartition("|")[2]
        if not shape or len(shape) > 16 or not 0 < math.prod(shape) <= max_values:
            raise ValueError(
                f"the {what}'s shape {shape[:16]} is empty or too large: "
                f"the limit is {max_values:,} values"
            )
        tensor = data if isinstance(data, Tensor) else self[lane].decode(data, shape)
        self.shapes[lane] = shape
        # A large gradient is for `clip_norm` to deal with.
        return tensor if lane.startswith("gradient") else self.checked(what, tensor, shape)

    def last_sent(self) -> Sent:
        """What a gradient must know of the activation that it answers."""
        lanes = [lane for lane in self.shapes if lane.partition("|")[0] == "activation"]
        return {
            lane: (self.shapes[lane], [stage.save() for stage in _selectors(self[lane])])
            for lane in lanes
        }

    @contextmanager
    def answering(self, sent: Sent) -> Iterator[None]:
        """Receive as though those had been the last activations to leave."""
        present = self.last_sent()
        self._recall(sent)
        yield
        self._recall(present)

    def _recall(self, sent: Sent) -> None:
        for lane, (shape, states) in sent.items():
            self.shapes[lane] = shape
            for stage, state in zip(_selectors(self[lane]), states, strict=True):
                stage.load(state)

    def checked(self, what: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if tensor.shape != tuple(shape):
            raise ValueError(f"the {what} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
        limit = self.settings.max_magnitude
        if tensor.numel():
            complaint = f"the {what} holds NaN or a value beyond max_magnitude={limit:g}"
            self.checks.require(tensor.abs().max(), complaint, limit)
        return tensor

    def saved(self) -> SavedLanes:
        codecs = {lane: codec.state_dict() for lane, codec in self.codecs.items()}
        return SavedLanes(self.chosen, self.restarts, self.shapes, codecs)

    def restore(self, saved: SavedLanes) -> None:
        self.chosen, self.restarts, self.shapes = saved.chosen, saved.restarts, saved.shapes
        self.codecs = {}
        for lane, state in saved.codecs.items():
            self[lane].load_state_dict(state)


class WeightsFormat:
    """For some layers' weights. Both ends know the `initial` buffers, so those need not travel."""

    def __init__(self, initial: Flattener, device: torch.device) -> None:
        self.initial, self.sizes = initial.read().to(device), initial.buffer_sizes()
        self.device = device
        self.none_changed = np.packbits(np.ones(len(self.sizes), bool)).tobytes()

    def buffers_alone(self, buffers: Tensor) -> Update:
        if not self.sizes:
            return Update()
        if buffers is self.initial.buffers:
            return Update(unchanged=self.none_changed)
        pairs = zip(buffers.split(self.sizes), self.initial.buffers.split(self.sizes), strict=True)
        same = np.array([torch.equal(*pair) for pair in pairs])
        changed = buffers[~self._spread(same)].numpy().astype("<f8").tobytes()
        return Update(buffers=changed, unchanged=np.packbits(same).tobytes() if same.any() else b"")

    def exact(self, weights: Weights) -> Update:
        update = self.buffers_alone(weights.buffers)
        update.vector = weights.vector
        return update

    def pack(self, lanes: Lanes, lane: str, weights: Weights, base: Weights) -> Update:
        """float32 sends the weights themselves, which is exact; other codecs send the change."""
        update = self.exact(weights)
        if lanes.spec("sync_codec") != "float32" and len(weights.vector):
            update.vector = lanes[lane].encode(
                weights.to(self.device).vector - base.to(self.device).vector
            )
            update.difference = True
        return update

    def unpack(self, lanes: Lanes, lane: str, update: Update, base: Weights) -> Weights:
        vector, shape = base.vector.to(self.device), base.vector.shape
        if update.difference and isinstance(update.vector, bytes):
            change = lanes.checked("update", lanes[lane].decode(update.vector, shape), shape)
            vector = vector + change.to(self.device)
        elif isinstance(update.vector, Tensor) and lane == "download":  # checked as an average
            vector = update.vector
        elif update.vector is not None:
            vector = lanes.checked("update", _values(update.vector, "<f4"), shape)
        return Weights(vector.to(self.device), self._buffers(lanes, update))

    def _buffers(self, lanes: Lanes, update: Update) -> Tensor:
        if not update.buffers and (not self.sizes or update.unchanged == self.none_changed):
            return self.initial.buffers
        bits = np.frombuffer(update.unchanged[: len(self.sizes)] or b"\0", np.uint8)
        sent = ~self._spread(np.unpackbits(bits, count=len(self.sizes)))
        values, initial = _values(update.buffers, "<f8"), self.initial.buffers
        if len(values) != (count := int(sent.sum())):
            raise ValueError(f"the update's buffers has shape ({len(values)},), not ({count},)")
        buffers = initial.masked_scatter(sent, values)
        # A mask may hold -inf from the start. Counters and variances outgrow max_magnitude
        # honestly, so they get its square.
        moved = buffers[buffers != initial]
        lanes.checked("update's buffers", moved.abs().sqrt(), moved.shape)
        return buffers

    def _spread(self, flags: np.ndarray) -> Tensor:
        """From a flag for each buffer to one for each of their values."""
        return torch.from_numpy(np.repeat(flags.astype(bool), np.array(self.sizes, int)))


def _values(data: Payload, dtype: str) -> Tensor:
    if isinstance(data, Tensor):
        return data
    if len(data) % np.dtype(dtype).itemsize:
        raise ValueError("the update is cut short")
    return torch.from_numpy(np.frombuffer(data, dtype).copy())
