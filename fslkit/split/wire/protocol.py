"""What server and clients send each other. proto/fsl.proto has the same fields, and explains them.

These are plain objects, which a simulation hands over as they are. Only `transport/` makes bytes of
them, and `size_of` says how many that would be.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fslkit.split.state import pack_tree

PROTOCOL = 4
GO_ON, TRAIN, VALIDATE, TEST, STOP = range(5)  # an order's command
GRPC_PREFIX = 5  # a flag and a length before each message
MAX_MESSAGE_BYTES = 512 * 2**20
REPORTED = ("report", "logged")  # an answer's fields that are only for the run folder
_NUMBERS = (int, float)

Payload = bytes | Tensor  # a tensor stands for its values as float32
Tree = dict[str, Any]  # which travels as `pack_tree` packs it


@dataclass
class Shard:
    number: int = 0
    parts: int = 0
    data: bytes = b""


@dataclass
class JoinRequest:
    name: str = ""
    protocol: int = 0
    shard: Shard | None = None


@dataclass
class JoinResponse:
    client_id: int = 0
    key: str = ""
    settings: str = ""
    run: str = ""


@dataclass
class Remark:
    state: Tree | None = None


@dataclass
class Item:
    path: str = ""
    coded: Payload | None = None
    exact: bytes | None = None
    labels: bytes | None = None
    json: bytes | None = None
    shape: list[int] = field(default_factory=list)


@dataclass
class Query:
    state: Tree | None = None
    items: list[Item] = field(default_factory=list)


@dataclass
class Batch:
    tensor: Payload | None = None
    labels: bytes | None = None
    shape: list[int] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    skip: int = 0


@dataclass
class Update:
    vector: Payload | None = None
    buffers: bytes = b""
    difference: bool = False
    unchanged: bytes = b""


@dataclass
class Hello:
    weights_hash: bytes = b""
    train_examples: int = 0
    validation_examples: int = 0
    test_examples: int = 0
    frozen: bool = False
    half_only: bool = False
    base_hash: bytes = b""
    noise_multiplier: float = 0.0


@dataclass
class Score:
    value: float | None = None
    loss: float = 0.0


@dataclass
class Codecs:
    codec: str = ""
    gradient_codec: str = ""
    sync_codec: str = ""


@dataclass
class Order:
    reply: Batch | None = None
    state: Tree | None = None
    keep: int = 0
    weights: Update | None = None
    codecs: Codecs | None = None
    command: int = GO_ON
    epoch: int = 0
    step: int = 0
    steps: int = 0
    upload: bool = False
    broadcast: list[Item] = field(default_factory=list)
    server_half: Update | None = None
    waited_ms: float = 0.0


@dataclass
class Column:
    name: str = ""
    steps: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # floats, or tensors that are still unread


@dataclass
class Answer:
    hello: Hello | None = None
    batches: list[Batch] = field(default_factory=list)
    update: Update | None = None
    upload: list[Item] = field(default_factory=list)
    score: Score | None = None
    latency_ms: float = 0.0
    round_trip_ms: float = 0.0
    private_steps: int = 0
    report: Tree | None = None
    logged: list[Column] = field(default_factory=list)

    def reported_bytes(self) -> int:
        return sum(field_size(part) for name in REPORTED if (part := getattr(self, name)))

    def steps_logged(self) -> dict[int, dict[str, Any]]:
        rows: dict[int, dict[str, Any]] = {}
        for column in self.logged:
            for step, value in zip(column.steps, column.values, strict=True):
                rows.setdefault(step, {})[column.name] = value
        return rows


@dataclass
class Job:
    client: int = 0
    order: Order | None = None
    round_trip_ms: float = 0.0
    may_pause: bool = False
    state: Tree | None = None
    own_part: bool = False


@dataclass
class Result:
    answers: list[Answer] = field(default_factory=list)
    flops: list[float] = field(default_factory=list)
    state: Tree | None = None
    failure: Tree | None = None


def size_of(message: Any, without: tuple[str, ...] = ()) -> int:
    """The bytes that protobuf makes of a message. It leaves out a field that is at its default.

    >>> size_of(Order(command=TRAIN, step=300)), size_of(Batch(tensor=b"abc", shape=[1, 3]))
    (5, 9)
    """
    defaults, total = vars(type(message)), 0
    for name, value in vars(message).items():
        is_sent = value is not None and (defaults.get(name, 0) is None or value)
        if is_sent and name not in without:
            total += field_size(value)
    return total


def field_size(value: Any) -> int:
    """A tag, and then a number, or a length and so many bytes."""
    if isinstance(value, _NUMBERS):
        return 1 + _number_size(value)
    if type(value) is list and not isinstance(value[0], (*_NUMBERS, Tensor)):
        return sum(map(field_size, value))
    length = length_of(value)
    return 1 + _number_size(length) + length


def length_of(value: Any) -> int:
    if value is None or isinstance(value, bytes):
        return len(value or b"")
    if isinstance(value, list):
        return sum(map(_number_size, value))
    if isinstance(value, (str, dict)):
        return len(value.encode() if isinstance(value, str) else pack_tree(value))
    return 4 * value.numel() if isinstance(value, Tensor) else size_of(value)


def _number_size(number: float | Tensor) -> int:
    return (number.bit_length() + 6) // 7 or 1 if isinstance(number, int) else 8
