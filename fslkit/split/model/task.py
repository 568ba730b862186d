"""What a problem must supply to be trained: two halves, data, a loss and metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fslkit.split.model.cutting import cut_model
from fslkit.split.model.labels import pack_tensor, unpack_tensor
from fslkit.split.model.nests import Nest, call
from fslkit.split.model.parties import Parties


@dataclass
class ClientData:
    """One client's examples. Each Dataset gives (input, label) pairs, and may be absent.

    >>> pairs = [(torch.ones(3), day % 2) for day in range(10)]
    >>> data = ClientData(train=pairs[:8], test=pairs[8:])
    >>> len(data.train), data.validation
    (8, None)
    """

    train: Dataset | None
    validation: Dataset | None = None
    test: Dataset | None = None


@dataclass(eq=False)
class Task:
    """A model in two halves, with each client's data. `fslkit.train` leaves it unchanged.

    client: inputs -> activation. Each is a tensor with the batch first, a tuple, which is
        passed as arguments, or a dict, which is passed as keywords.
    server: activation -> outputs.
    clients: name -> `ClientData`, or a plain Dataset, of which a seeded 15% is held out for
        validation and 15% for the test. A list is named client-0, client-1, ...
        One Dataset alone is one client, or as many as the `clients` setting asks for.
    loss: (outputs, labels) -> the batch's mean loss. A module's parameters are trained too.
    metrics: name -> function (outputs, labels) -> number, on CPU tensors; or one function that
        returns a dict. The first is the validation score; with none, the loss is. A metric that
        is undefined returns NaN or raises ValueError.
    test: a Dataset on which the whole federation's model is scored at each evaluation. Plain
        Datasets then hold out no test, and validation data only for `keep="best"` or `patience`.
    base_model: the name of the pretrained model that the frozen parameters come from. They are
        then left out of the run folder, and the task must be built with the same ones again.
    higher_is_better: false where the first metric is an error rate.
    collate: list of (input, label) -> (inputs, labels), where stacking is not enough.
    example: a small (inputs, labels) batch, for a server that has no data.

    Subclasses may override the methods below.

    >>> from torch.utils.data import TensorDataset
    >>> data = TensorDataset(torch.randn(100, 8), torch.randn(100, 1))
    >>> task = Task(nn.Linear(8, 4), nn.Linear(4, 1), {"north": data}, nn.MSELoss())
    >>> task.server(task.client(torch.zeros(2, 8))).shape
    torch.Size([2, 1])
    """

    client: nn.Module
    server: nn.Module
    clients: Mapping[str, Any] | Sequence[Any]
    loss: Callable[[Tensor, Tensor], Tensor]
    metrics: Mapping[str, Callable[[Tensor, Tensor], Any]] | Callable[..., Any] | None = None
    _: KW_ONLY
    name: str = "custom"
    test: Any = None
    base_model: str | None = None
    higher_is_better: bool = True
    collate: Callable[[list[Any]], tuple[Nest, Tensor]] | None = None
    example: tuple[Nest, Tensor] | None = None
    # Examples evaluated in one pass; unset, the run's batch size.
    evaluation_batch_size: int | None = None
    # For the run's record: a dict per data set, with name, hash, rows, licence and credit.
    data_info: list[dict[str, Any]] = field(default_factory=list)

    # What reading the data assumed or changed, by client, for the run's summary.
    notes: dict[str, list[str]] = field(default_factory=dict)
    # The files and folders that nobody trains on, which `fslkit train` prints. Each name has its
    # use: "validation", "test", or why it has none, as in "left out, as it has no labels".
    held_out: dict[str, str] = field(default_factory=dict)

    # True where `run_server` reads the labels, which rules out the u_shaped method.
    server_needs_labels = False
    # True where the halves were already built around the `bottleneck` setting.
    builds_bottleneck = False
    # True where every input has the shape of `example`'s, so that no batch needs measuring.
    fixed_input_shape = False
    # True where even a simulated client is never sent the server's half, to evaluate with.
    is_too_large_for_clients = False
    # False where a joined client keeps its `extras` to itself.
    reports_extras = True
    # The arithmetic of a training step, in forward passes. Frozen weights need no gradient.
    training_passes = 3
    # Columns that steps.parquet starts with even where `log_columns` gives them no value.
    step_columns = ("Loss",)  # type: tuple[str, ...]

    # What each of `classes`' numbers is called, for plots.
    class_names = ()  # type: Sequence[str]

    # The values of its `cut` setting that `fslkit.cuts` compares.
    cut_points = ()  # type: Sequence[Any]

    # Settings that the data decided, and that building the task without its data will need.
    decided = {}  # type: Mapping[str, Any]

    # What `join` calls the inputs, the labels and the tensors of `extras`.
    words = ("inputs", "labels", "the tensors of the task's extras()")
    # In a vertical run: how many `rows` were matched, and how many of each party's were not.
    matching = {}  # type: Mapping[str, Any]
    _other_cuts = {}  # type: Mapping[int, tuple[nn.Module, nn.Module]]
    _is_shaped = False  # it has a run's bottleneck, and what that run's method changed
    _example_is_data = False  # it had no `example`, so a run took a client's first two
    _client_word = "client"
    _is_vetted = False  # under `dp_epsilon` it fits no `extras`, and a batch only stacks examples
    _is_hosted = False  # it answers a device, which must not take all memory
    _was_served = False  # its clients were real, and read their data in their own way
    _owner = ""  # whose own weights it holds, where each client has its own

    def __post_init__(self) -> None:
        given: Any = self.clients
        if hasattr(given, "column_names") and isinstance(given, Mapping) and "train" in given:
            given = ClientData(*map(given.get, ("train", "validation", "test")))  # a DatasetDict
        if not isinstance(given, Mapping) and (
            isinstance(given, Dataset | ClientData) or hasattr(given, "column_names")
        ):
            self.clients = [given]  # for the `clients` setting to deal out
        for data in self.clients.values() if isinstance(self.clients, Mapping) else self.clients:
            for dataset in vars(data).values() if isinstance(data, ClientData) else [data]:
                _check_dataset(dataset)
        _check_dataset(self.test)
        if isinstance(self.metrics, list | tuple):
            raise TypeError('Name each metric, as in metrics={"accuracy": accuracy}.')

    @classmethod
    def cut(cls, model: nn.Module, index: int | str, *args: Any, **kwargs: Any) -> Self:
        """Give the clients the layers before a number, or all up to and with a named module.

        A number needs an nn.Sequential. A name, such as "layer1" or "blocks.2", works for any
        model that torch.fx can trace. The other arguments are Task's.

        >>> model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1))
        >>> task = Task.cut(model, 2, {}, nn.MSELoss())
        >>> len(task.client), len(task.server)
        (2, 1)
        """
        return cls(*cut_model(model, index), *args, **kwargs)

    @classmethod
    def vertical(
        cls,
        halves: Mapping[str, nn.Module],
        server: nn.Module,
        data: Any,
        loss: Callable[[Tensor, Tensor], Tensor],
        metrics: Any = None,
        *,
        combine: str = "concat",
        holder: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Parties that hold different inputs of the same examples. The server has the labels.

        halves: name -> the module of that party. Activations are joined in this order.
        server: takes them all, after `combine`: "concat", "sum" or "mean".
        data: a Dataset or `ClientData` of ({name: input, ...}, label).
        holder: the party that is the server too, if the one with the labels has inputs.

        >>> rows = [({"bank": torch.ones(3), "shop": torch.ones(5)}, 1)] * 20
        >>> halves = {"bank": nn.Linear(3, 4), "shop": nn.Linear(5, 4)}
        >>> list(Task.vertical(halves, nn.Linear(8, 2), rows, nn.CrossEntropyLoss()).halves)
        ['bank', 'shop']
        """
        clients = [] if data is None else [data]
        return cls(Parties(halves, combine, holder), server, clients, loss, metrics, **kwargs)

    @property
    def halves(self) -> dict[str, nn.Module]:
        """In a vertical task, each party's module. `client` runs them all, and combines."""
        if not isinstance(self.client, Parties):
            raise AttributeError("Only a vertical task has halves. This one has client and server.")
        return self.client.by_name()

    def run_server(self, server: nn.Module, activation: Nest, labels: Tensor) -> Tensor:
        """The outputs that `loss` takes.

        With `bottleneck` set, `server` is an nn.Sequential that starts with a widening layer.
        """
        return call(server, activation)

    def predict(self, server: nn.Module, activation: Nest, outputs: Tensor) -> Tensor:
        """What `metrics` and `tabulate` take, where that is not `run_server`'s `outputs`.

        Batches of predictions or labels that differ in length are joined with -100 as padding.
        """
        return outputs

    def halves_at(self, cut: int) -> tuple[nn.Module, nn.Module]:
        """Two halves made of the very same layers, for a client with a `cut` of its own.

        Of two nn.Sequentials, the client gets so many layers, as from `Task.cut`.
        """
        if not (type(self.client) is type(self.server) is nn.Sequential):
            raise ValueError(
                "Setting cut: a cut for each client needs two halves that are nn.Sequentials, or "
                "a Task with its own halves_at method."
            )
        return cut_model(nn.Sequential(*self.client, *self.server), cut)

    def export(self, folder: Path) -> None:
        """Write the kept model, which the halves now hold, in a format of the task's own."""

    def pack_labels(self, labels: Tensor) -> bytes:
        return pack_tensor(labels)

    def unpack_labels(self, data: bytes, count: int) -> Tensor:
        """The labels of `count` examples. A bad payload is a ValueError."""
        return unpack_tensor(data, count)

    def log_columns(self, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
        """One batch's numbers for steps.parquet, beside its loss. Tensors are read later."""
        return {}

    def tabulate(self, predictions: Tensor, labels: Tensor) -> dict[str, Any]:
        """Columns of predictions.parquet. A Dataset with `rows(indices) -> dict` adds its own."""
        return {"prediction": predictions.tolist(), "target": labels.tolist()}

    def classes(self, labels: Tensor) -> Tensor:
        """A class for each example, by which a partition skews the clients."""
        rows = labels.reshape(len(labels), -1).double()
        are_shares = (rows >= 0).all() and ((rows.sum(dim=1) - 1).abs() < 0.02).all()
        if rows.shape[1] > 1 and are_shares:  # one-hot or soft labels
            return rows.argmax(dim=1)
        first = rows[:, 0]
        if torch.equal(first, first.round()):
            return first.long()
        quartiles = first.float().quantile(torch.tensor([0.25, 0.5, 0.75]))
        return torch.bucketize(first.float(), quartiles)

    def auxiliary_head(self) -> nn.Module | None:
        """The client's own head under the local_loss method; None copies the server's half."""
        return None

    def extras(self) -> dict[str, Tensor]:
        """Tensors that the model file needs besides the weights, from the data in `clients`."""
        return {}

    def load_extras(self, extras: dict[str, Tensor]) -> None:
        """Take back what `extras` gave, when the task is built again without its data."""

    def read(self, data: Any, **options: Any) -> dict[str, Any]:
        """What `fslkit.predict` was given, by the name of the client that each part belongs to."""
        for name in options:
            raise ValueError(f"Task {self.name!r} has no use for that. Leave {name} unset.")
        return {"": data}

    def also_told(self) -> list[str]:
        """What else a joined client's `data_info` tells the server, in words for `join` to say."""
        return []

    def check_extras(self, extras: dict[str, Tensor]) -> None:
        """Raise ValueError if a joined client's `extras` would spoil the model file."""

    def check_joining(self, joining: list[dict[str, Any]], present: list[dict[str, Any]]) -> None:
        """Raise ValueError if a client's `data_info` does not go with that of the others."""

    def predict_table(self, name: str, data: Any, client: str | None) -> Any:
        """A DataFrame for one part that `read` gave; None takes it for inputs or a Dataset.

        `client` is as the caller of `fslkit.predict` gave it.
        """

    def _take_options(self, options: dict[str, Any]) -> None:
        """Those of `fslkit.predict` that say how to write."""
        for name in options:
            raise ValueError(f"This model writes no text. Leave {name} unset.")

    def _answer(self, question: str, activation: Nest, **options: Any) -> Any:
        """What `fslkit.predict` wants of the server's half. A device asks its host for this."""
        if question == "forward":
            return call(self.server, activation)
        if (labels := options.get("labels")) is None:
            labels = self._stand_in(options["count"])
        return self.predict(
            self.server, activation, self.run_server(self.server, activation, labels)
        )

    def _check_parent(self, settings: Mapping[str, Any]) -> None:
        """Raise ValueError if weights that were trained under these would mean something else."""

    def _stand_in(self, count: int) -> Tensor:
        """For labels that nobody knows, in the shape that the task expects."""
        like = torch.zeros(1) if self.example is None else self.example[1][:1]
        return like.expand(count, *like.shape[1:])

    def _for_service(self) -> nn.Module:
        """The server's half, made as fast as it can be now that it will not learn again."""
        return self.server

    def _remembered_bytes(self) -> int:
        """What `_answer` keeps for the next question."""
        return 0

    def _further_scores(
        self, tests: Mapping[str, Any], model_of: Callable[[str], Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """For the summary and the table of predictions: what needs the kept model itself."""
        return {}, {}

    def baselines(self) -> dict[str, float]:
        """Test scores of simple rules, by name, to print beside the model's."""
        return {}

    def _baselines_on(self, dataset: Any, indices: Any) -> dict[str, float]:
        """As `baselines`, on these examples of one client."""
        return {}

    def _unit(self) -> str:
        """What `dp_epsilon` protects."""
        return "any one training example"

    def _apart(self, activation: Nest) -> Nest:
        """An activation in a form whose examples can be told apart: by default, one in each row."""
        return activation


def _check_dataset(data: Any) -> None:
    kind = type(data).__name__
    if isinstance(data, DataLoader | Tensor) or (type(data) is tuple and len(data) == 2):
        raise TypeError(
            f"A client's data is a {kind}. Give a Dataset, such as "
            "TensorDataset(inputs, labels) or a DataLoader's .dataset."
        )
    is_stream = isinstance(data, IterableDataset) or not hasattr(data, "__len__")
    can_be_indexed = getattr(type(data), "__getitem__", Dataset.__getitem__) != Dataset.__getitem__
    if data is not None and is_stream and not (can_be_indexed and hasattr(data, "__len__")):
        raise TypeError(
            f"A client's data is a {kind}, and batches are drawn by index. Give a Dataset "
            "with __len__ and __getitem__, or a list of its examples: list(data)."
        )


def accuracy(outputs: Tensor, labels: Tensor) -> float:
    return (outputs.argmax(dim=1) == labels).double().mean().item()


class Classifying(Task):
    """Labels count through `class_names`, and the outputs are their logits."""

    def unpack_labels(self, data: bytes, count: int) -> Tensor:
        return unpack_tensor(data, count, classes=len(self.class_names))

    def likeliest(self, logits: Tensor) -> dict[str, Any]:
        probability, number = logits.softmax(dim=1).max(dim=1)
        names = np.array(self.class_names)
        return {"prediction": names[number.numpy()], "probability": probability.numpy()}

    def tabulate(self, predictions: Tensor, labels: Tensor) -> dict[str, Any]:
        return self.likeliest(predictions) | {"target": np.array(self.class_names)[labels.numpy()]}
