"""The messages of wire/protocol.py as protobuf's bytes, and back."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from torch import Tensor

from fslkit.split import fsl_pb2
from fslkit.split.model.checks import read_all
from fslkit.split.state import pack_tree, unpack_tree
from fslkit.split.wire import protocol

T = TypeVar("T")
TREES = ("state", "report", "failure")  # the fields that `pack_tree` packs
MAX_STRUCTURE_BYTES = 4 * 2**20  # of the JSON in such a field, from another machine
PART_BYTES = 16  # an entry of a list counts as this much of that: it may be two bytes on the wire


def serialized(message: Any) -> bytes:
    return _to_protobuf(message).SerializeToString()


def _to_protobuf(value: Any) -> Any:
    if isinstance(value, protocol.Column):
        return fsl_pb2.Column(name=value.name, steps=value.steps, values=read_all(value.values))
    if isinstance(value, Tensor):
        return value.cpu().numpy().astype("<f4", copy=False).tobytes()
    if isinstance(value, float):
        return value + 0.0  # protobuf would spend nine bytes on -0.0, and `size_of` none
    if isinstance(value, dict):
        return pack_tree(value)
    if isinstance(value, list):
        return [_to_protobuf(item) for item in value]
    if type(value).__module__ != protocol.__name__:
        return value
    fields = {name: _to_protobuf(inner) for name, inner in vars(value).items()}
    return getattr(fsl_pb2, type(value).__name__)(**fields)


def deserialized(kind: type[T], raw: bytes, max_structure: int = MAX_STRUCTURE_BYTES) -> T:
    """Bytes that are no such message are a ValueError."""
    try:
        message = getattr(fsl_pb2, kind.__name__).FromString(raw)
    except DecodeError:
        raise ValueError(f"its message is no {kind.__name__}") from None
    return _Reader(max_structure).read(message)


class _Reader:
    """For one message, of which it makes a bounded number of objects."""

    def __init__(self, max_structure: int) -> None:
        self.max_structure, self.parts_left = max_structure, max_structure // PART_BYTES

    def read(self, message: Any) -> Any:
        made = getattr(protocol, message.DESCRIPTOR.name)()
        for field, value in message.ListFields():
            if field.name not in vars(made):
                raise ValueError(f"its {field.name} does not come alone")
            is_list = isinstance(getattr(made, field.name), list)
            setattr(made, field.name, (self._list if is_list else self._value)(field, value))
        return made

    def _list(self, field: Any, values: Any) -> list[Any]:
        self.parts_left -= len(values)
        if self.parts_left < 0:
            raise ValueError("its message has too many parts")
        return [self._value(field, value) for value in values]

    def _value(self, field: Any, value: Any) -> Any:
        if field.message_type:
            return self.read(value)
        if field.name not in TREES:
            return value
        if not isinstance(tree := unpack_tree(value, self.max_structure), dict):
            raise ValueError(f"its {field.name} is no dict")
        return tree
