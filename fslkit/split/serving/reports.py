"""What a real client may send and report. A server cannot know its data, and must bound it.

Reports never reach the weights, but a bad one could still break the end of everybody's run.
"""

import math
from collections import defaultdict
from pathlib import PurePath
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fslkit.split.memory import first_state
from fslkit.split.model.examples import join_batches
from fslkit.split.model.randomness import largest_batch
from fslkit.split.model.scoring import measure
from fslkit.split.model.task import Task
from fslkit.split.peers import Peer
from fslkit.split.roles import Roles
from fslkit.split.state import pack_tree
from fslkit.split.wire.encoding import ALWAYS_ALLOWED, LONGER_INPUTS
from fslkit.split.wire.protocol import MAX_MESSAGE_BYTES, Answer, Column

REPORT_BYTES = 32 * 2**20


def most_values(roles: Roles) -> int:
    """In one of a method's messages."""
    values = largest_batch(roles.settings) * max(
        own.halves.activation_values() for own in roles.placements
    )
    # Such a method may upload several vectors as long as the weights.
    if not roles.is_built_in or roles.defines("upload"):
        return max(LONGER_INPUTS * values, ALWAYS_ALLOWED, 8 * _weights(roles))
    if roles.halves.task.fixed_input_shape and roles.method.trips == 1 and not roles.client_scores:
        return values
    return max(LONGER_INPUTS * values, ALWAYS_ALLOWED)


def most_bytes(roles: Roles) -> int:
    """The most that an honest client sends at once, at up to 16 bytes for a value."""
    if roles.settings.local_epochs and roles.splits and not roles.waits:
        return MAX_MESSAGE_BYTES  # a whole pass travels at once, and its length is the client's
    batches = 1 if roles.waits else roles.settings.local_steps
    batches = max(batches, math.ceil(roles.halves.evaluation_size / roles.settings.batch_size))
    largest = 16 * (_weights(roles) + batches * most_values(roles))
    return min(REPORT_BYTES + largest, MAX_MESSAGE_BYTES)


def _weights(roles: Roles) -> int:
    return sum(tensor.numel() for tensor in roles.held.state_dict().values())


MAX_TEXT = 1000
INFO_TEXTS = ("name", "hash", "licence", "credit", "source", "periods", "read_with")


def describe_data(task: Task, name: str, is_private: bool = False) -> dict[str, Any]:
    """What a server with no data needs for the model file: normalisers, hashes and credits."""
    tensors = task.extras() if task.reports_extras else {}
    own = {key: tensor for key, tensor in tensors.items() if f"/{name}/" in key}
    sets = [info for info in task.data_info if info.get("name") == name] or task.data_info
    if is_private:  # a hash would confirm a guess at the data
        sets = [{k: v for k, v in info.items() if k not in ("hash", "rows")} for info in sets]
    sets = [info | {"name": PurePath(str(info.get("name", ""))).name} for info in sets]  # no path
    listed = [
        {key: " ".join(str(info[key]).split())[:MAX_TEXT] for key in INFO_TEXTS if key in info}
        | {"rows": int(info.get("rows", 0))}
        for info in sets
    ]
    return {"tensors": own or tensors, "data_info": listed}


MAX_TEST_EXAMPLES = 1_000_000  # on one client
MAX_LENGTH = 512  # of a prediction or a label that is a sequence, such as a transcript
MAX_EXTRAS_BYTES = 2**20
MAX_ITEMS = 1000  # data sets, or extra tensors, on one client
MAX_COLUMNS = 16


def _need(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_TEXT and value.isprintable()


class Inspector:
    def __init__(self, roles: Roles) -> None:
        halves = roles.halves
        self.roles, self.task, model = roles, halves.task, halves.copy(halves.model).eval()
        with torch.no_grad():
            activation = halves.run_client(model["client"], halves.example[0])
            outputs = halves.run_server(
                model["server"], activation, halves.example[1].to(halves.device)
            )
            self.predictions = self.task.predict(model["server"], activation, outputs)
        self.columns = {"Loss", *self.task.step_columns}
        self.columns |= self.task.log_columns(halves.outputs, halves.example[1]).keys()
        self.first_state = first_state(roles.method, halves.device) if roles.crosses else {}
        self.added: defaultdict[int, set[str]] = defaultdict(set)  # by each client's method

    def check(self, peer: Peer, answer: Answer) -> None:
        """The numbers beside the tensors, which `Lanes` checks; and the report."""
        times, report = (answer.latency_ms, answer.round_trip_ms), answer.report or {}
        _need(all(0 <= ms < math.inf for ms in times), "its latency is NaN, infinite or negative")
        _need(
            math.isfinite(answer.score and answer.score.value or 0), "its score is NaN or infinite"
        )
        self._logged(peer, answer.logged)
        if answer.hello:
            is_few = answer.hello.test_examples <= MAX_TEST_EXAMPLES
            _need(is_few, f"it has more than {MAX_TEST_EXAMPLES:,} test examples")
            _need(len(peer.spent) < MAX_ITEMS, "it has changed its noise too often")
            return self._extras(report)
        _need(
            report.keys() <= {"predictions", "labels", "own"},
            "its report has unknown parts",
        )
        if report.keys() & {"predictions", "labels"}:
            self._test(peer, report)
        if "own" in report:
            self._own(peer, *report["own"])

    def _own(self, peer: Peer, kept: Any, state: Any) -> None:
        like = self.roles.placement(peer.name).first_kept
        fits = [(a.shape, a.dtype) for a in kept] == [(b.shape, b.dtype) for b in like]
        _need(fits and kept[0].isfinite().all(), "its personal layers are malformed")
        is_known = pack_tree(state) in map(pack_tree, (None, {}, self.first_state))
        _need(is_known, "it reported a state of its own")

    def _logged(self, peer: Peer, columns: list[Column]) -> None:
        steps = {step for column in columns for step in column.steps}
        _need(len(steps) <= peer.per_epoch + 1, "it reported more steps than an epoch has")
        added = self.added[peer.index] | {column.name for column in columns} - self.columns
        fits = len(added) <= MAX_COLUMNS * (not self.roles.is_built_in)
        _need(fits and all(map(_is_text, added)), "it logged an unknown column")
        self.added[peer.index] = added
        for column in columns:
            _need(len(column.steps) == len(column.values), "its log is malformed")
            _need(not any(abs(v) > 1e30 for v in column.values), "it logged too large a number")

    def _test(self, peer: Peer, test: dict[Any, Any]) -> None:
        is_ordered = peer.scoring and peer.scoring.phase == "test"
        _need(is_ordered, "it reported a test that nobody ordered")
        predictions, labels, count = test["predictions"], test["labels"], peer.examples["test"]
        self._like(predictions, self.predictions, count)
        self._like(labels, self.roles.halves.example[1], count)
        measure(self.task, join_batches(predictions), join_batches(labels))
        for pair in zip(predictions, labels, strict=True):
            pd.DataFrame(self.task.tabulate(*pair))

    def _like(self, batches: Any, example: Tensor, count: int) -> None:
        _need(
            isinstance(batches, list) and sum(map(len, batches)) == count, "its test is cut short"
        )
        for batch in batches:
            fits = batch.shape[1:] == example.shape[1:]
            may_vary = not (example.is_floating_point() and self.task.fixed_input_shape)
            if may_vary and example.ndim == batch.ndim > 1:
                longest = max(MAX_LENGTH, example.shape[1], getattr(self.task, "longest", 0))
                _need(batch.shape[1] <= longest, f"its test has a sequence of over {longest} steps")
                fits = batch.shape[2:] == example.shape[2:]
            _need(fits and batch.dtype == example.dtype, "its test has the wrong shape or type")
            _need(batch.isfinite().all(), "its test holds NaN or infinity")

    def _extras(self, extras: dict[Any, Any]) -> None:
        _need(extras.keys() == {"tensors", "data_info"}, "its extras have unknown parts")
        tensors, sets = extras["tensors"], extras["data_info"]
        _need(
            isinstance(sets, list) and len(sets) + len(tensors) <= MAX_ITEMS, "it has too many sets"
        )
        for info in sets:
            texts = {key: value for key, value in info.items() if key != "rows"}
            _need(texts.keys() <= set(INFO_TEXTS), "its data has an unknown property")
            _need(all(map(_is_text, texts.values())), "its data has a name that is not plain text")
            _need(type(info["rows"]) is int and 0 <= info["rows"] < 2**53, "its rows are no count")
        for name, tensor in tensors.items():
            is_weight = name.startswith(("client/", "server/", "loss/", "fslkit.", "__"))
            _need(_is_text(name) and not is_weight, "an extra tensor has the name of a weight")
            _need(tensor.isfinite().all(), "an extra tensor holds NaN or infinity")
        _need(sum(t.nbytes for t in tensors.values()) <= MAX_EXTRAS_BYTES, "its extras exceed 1 MB")
        self.task.check_extras(tensors)
