from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Command(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GO_ON: _ClassVar[Command]
    TRAIN: _ClassVar[Command]
    VALIDATE: _ClassVar[Command]
    TEST: _ClassVar[Command]
    STOP: _ClassVar[Command]
GO_ON: Command
TRAIN: Command
VALIDATE: Command
TEST: Command
STOP: Command

class RegisterRequest(_message.Message):
    __slots__ = ("client_name", "requested_client_id")
    CLIENT_NAME_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    client_name: str
    requested_client_id: int
    def __init__(self, client_name: _Optional[str] = ..., requested_client_id: _Optional[int] = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ("client_id", "total_clients", "session_id")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    TOTAL_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    client_id: int
    total_clients: int
    session_id: str
    def __init__(self, client_id: _Optional[int] = ..., total_clients: _Optional[int] = ..., session_id: _Optional[str] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("client_id", "activation_data", "true_target", "latency_ms", "compression_mode", "is_training", "payload_bytes", "raw_target", "classification_loss_weight", "regression_loss_weight")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_DATA_FIELD_NUMBER: _ClassVar[int]
    TRUE_TARGET_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_MODE_FIELD_NUMBER: _ClassVar[int]
    IS_TRAINING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAW_TARGET_FIELD_NUMBER: _ClassVar[int]
    CLASSIFICATION_LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    client_id: int
    activation_data: bytes
    true_target: float
    latency_ms: float
    compression_mode: str
    is_training: bool
    payload_bytes: int
    raw_target: float
    classification_loss_weight: float
    regression_loss_weight: float
    def __init__(self, client_id: _Optional[int] = ..., activation_data: _Optional[bytes] = ..., true_target: _Optional[float] = ..., latency_ms: _Optional[float] = ..., compression_mode: _Optional[str] = ..., is_training: bool = ..., payload_bytes: _Optional[int] = ..., raw_target: _Optional[float] = ..., classification_loss_weight: _Optional[float] = ..., regression_loss_weight: _Optional[float] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("gradient_data", "status_message", "next_compression_mode", "success", "loss", "prediction", "rain_probability", "classification_loss", "regression_loss", "next_rho")
    GRADIENT_DATA_FIELD_NUMBER: _ClassVar[int]
    STATUS_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    NEXT_COMPRESSION_MODE_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    RAIN_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    CLASSIFICATION_LOSS_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_LOSS_FIELD_NUMBER: _ClassVar[int]
    NEXT_RHO_FIELD_NUMBER: _ClassVar[int]
    gradient_data: bytes
    status_message: str
    next_compression_mode: str
    success: bool
    loss: float
    prediction: float
    rain_probability: float
    classification_loss: float
    regression_loss: float
    next_rho: int
    def __init__(self, gradient_data: _Optional[bytes] = ..., status_message: _Optional[str] = ..., next_compression_mode: _Optional[str] = ..., success: bool = ..., loss: _Optional[float] = ..., prediction: _Optional[float] = ..., rain_probability: _Optional[float] = ..., classification_loss: _Optional[float] = ..., regression_loss: _Optional[float] = ..., next_rho: _Optional[int] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("name", "protocol", "shard")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    name: str
    protocol: int
    shard: Shard
    def __init__(self, name: _Optional[str] = ..., protocol: _Optional[int] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("number", "parts", "data")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    number: int
    parts: int
    data: bytes
    def __init__(self, number: _Optional[int] = ..., parts: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("client_id", "key", "settings", "run")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    client_id: int
    key: str
    settings: str
    run: str
    def __init__(self, client_id: _Optional[int] = ..., key: _Optional[str] = ..., settings: _Optional[str] = ..., run: _Optional[str] = ...) -> None: ...

class Remark(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: bytes
    def __init__(self, state: _Optional[bytes] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("state", "items")
    STATE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    state: bytes
    items: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, state: _Optional[bytes] = ..., items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("path", "coded", "exact", "labels", "json", "shape")
    PATH_FIELD_NUMBER: _ClassVar[int]
    CODED_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    path: str
    coded: bytes
    exact: bytes
    labels: bytes
    json: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, path: _Optional[str] = ..., coded: _Optional[bytes] = ..., exact: _Optional[bytes] = ..., labels: _Optional[bytes] = ..., json: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("tensor", "labels", "shape", "items", "skip")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    tensor: bytes
    labels: bytes
    shape: _containers.RepeatedScalarFieldContainer[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    skip: int
    def __init__(self, tensor: _Optional[bytes] = ..., labels: _Optional[bytes] = ..., shape: _Optional[_Iterable[int]] = ..., items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., skip: _Optional[int] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("vector", "buffers", "difference", "unchanged")
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    vector: bytes
    buffers: bytes
    difference: bool
    unchanged: bytes
    def __init__(self, vector: _Optional[bytes] = ..., buffers: _Optional[bytes] = ..., difference: bool = ..., unchanged: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("weights_hash", "train_examples", "validation_examples", "test_examples", "frozen", "half_only", "base_hash", "noise_multiplier")
    WEIGHTS_HASH_FIELD_NUMBER: _ClassVar[int]
    TRAIN_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    TEST_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    HALF_ONLY_FIELD_NUMBER: _ClassVar[int]
    BASE_HASH_FIELD_NUMBER: _ClassVar[int]
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    weights_hash: bytes
    train_examples: int
    validation_examples: int
    test_examples: int
    frozen: bool
    half_only: bool
    base_hash: bytes
    noise_multiplier: float
    def __init__(self, weights_hash: _Optional[bytes] = ..., train_examples: _Optional[int] = ..., validation_examples: _Optional[int] = ..., test_examples: _Optional[int] = ..., frozen: bool = ..., half_only: bool = ..., base_hash: _Optional[bytes] = ..., noise_multiplier: _Optional[float] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("value", "loss")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    value: float
    loss: float
    def __init__(self, value: _Optional[float] = ..., loss: _Optional[float] = ...) -> None: ...

class Codecs(_message.Message):
    __slots__ = ("codec", "gradient_codec", "sync_codec")
    CODEC_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CODEC_FIELD_NUMBER: _ClassVar[int]
    SYNC_CODEC_FIELD_NUMBER: _ClassVar[int]
    codec: str
    gradient_codec: str
    sync_codec: str
    def __init__(self, codec: _Optional[str] = ..., gradient_codec: _Optional[str] = ..., sync_codec: _Optional[str] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("reply", "state", "keep", "weights", "codecs", "command", "epoch", "step", "steps", "upload", "broadcast", "server_half", "waited_ms", "piece")
    REPLY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CODECS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    SERVER_HALF_FIELD_NUMBER: _ClassVar[int]
    WAITED_MS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    reply: Batch
    state: bytes
    keep: int
    weights: Update
    codecs: Codecs
    command: Command
    epoch: int
    step: int
    steps: int
    upload: bool
    broadcast: _containers.RepeatedCompositeFieldContainer[Item]
    server_half: Update
    waited_ms: float
    piece: bytes
    def __init__(self, reply: _Optional[_Union[Batch, _Mapping]] = ..., state: _Optional[bytes] = ..., keep: _Optional[int] = ..., weights: _Optional[_Union[Update, _Mapping]] = ..., codecs: _Optional[_Union[Codecs, _Mapping]] = ..., command: _Optional[_Union[Command, str]] = ..., epoch: _Optional[int] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., upload: bool = ..., broadcast: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., server_half: _Optional[_Union[Update, _Mapping]] = ..., waited_ms: _Optional[float] = ..., piece: _Optional[bytes] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "steps", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    steps: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., steps: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("hello", "batches", "update", "upload", "score", "latency_ms", "round_trip_ms", "private_steps", "report", "logged", "piece")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_MS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_STEPS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    LOGGED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batches: _containers.RepeatedCompositeFieldContainer[Batch]
    update: Update
    upload: _containers.RepeatedCompositeFieldContainer[Item]
    score: Score
    latency_ms: float
    round_trip_ms: float
    private_steps: int
    report: bytes
    logged: _containers.RepeatedCompositeFieldContainer[Column]
    piece: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batches: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., upload: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., latency_ms: _Optional[float] = ..., round_trip_ms: _Optional[float] = ..., private_steps: _Optional[int] = ..., report: _Optional[bytes] = ..., logged: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., piece: _Optional[bytes] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("client", "order", "round_trip_ms", "may_pause", "state", "own_part")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_MS_FIELD_NUMBER: _ClassVar[int]
    MAY_PAUSE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    OWN_PART_FIELD_NUMBER: _ClassVar[int]
    client: int
    order: Order
    round_trip_ms: float
    may_pause: bool
    state: bytes
    own_part: bool
    def __init__(self, client: _Optional[int] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., round_trip_ms: _Optional[float] = ..., may_pause: bool = ..., state: _Optional[bytes] = ..., own_part: bool = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("answers", "flops", "state", "failure")
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    flops: _containers.RepeatedScalarFieldContainer[float]
    state: bytes
    failure: bytes
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., flops: _Optional[_Iterable[float]] = ..., state: _Optional[bytes] = ..., failure: _Optional[bytes] = ...) -> None: ...
