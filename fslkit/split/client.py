"""A client: it obeys the server's orders, by training and by scoring its model.

It has no socket, no thread and no clock. Whoever hosts it sends `hello()`, and then whatever `obey`
yields for each order.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fslkit.split.evaluation import Path
from fslkit.split.memory import first_state
from fslkit.split.model.checks import Checks
from fslkit.split.model.cost import Work
from fslkit.split.model.examples import evaluation_sample, size
from fslkit.split.model.nests import in_batches, moved
from fslkit.split.model.scoring import Tally, score
from fslkit.split.model.task import ClientData
from fslkit.split.party import Keeping, Snapshot
from fslkit.split.roles import Roles
from fslkit.split.schedulers import LatencyGenerator
from fslkit.split.state import pack_tree
from fslkit.split.training import Member, Training, TrainingState
from fslkit.split.wire.encoding import FROM_THE_SERVER, Encoder
from fslkit.split.wire.lanes import SavedLanes
from fslkit.split.wire.protocol import (
    GO_ON,
    TEST,
    TRAIN,
    VALIDATE,
    Answer,
    Batch,
    Hello,
    Order,
    Score,
)


@dataclass
class SavedClient:
    """Between two orders that it has carried out in full."""

    training: TrainingState
    lanes: SavedLanes | None = None
    keeping: Keeping = field(default_factory=Keeping)
    latencies: int = 0  # how many the profiler has drawn


class Client:
    def __init__(
        self,
        roles: Roles,
        member: Member,
        data: ClientData,
        training: Callable[..., Training] = Training,
    ) -> None:
        self.roles, self.settings, self.member, self.data = roles, roles.settings, member, data
        self.placement, self.work, self.keeping = roles.placement(member.name), Work(), Keeping()
        self.halves = self.placement.halves
        self.profiler = LatencyGenerator(member.index, self.settings)
        self.checks = Checks(may_wait=not member.is_joined)
        self.encoder = Encoder(
            self.halves, roles.method, member.index, FROM_THE_SERVER, self.checks
        )
        self.training = training(roles, member, data.train, self.encoder, self.work)
        self.on_idle: Callable[[], None] = lambda: None  # after a turn or an evaluation
        self.scoring: Any = None  # an evaluation that waits for the server's reply

    @property
    def is_idle(self) -> bool:
        return not (self.scoring or self.training.is_in_a_step)

    def hello(self) -> Answer:
        roles, half_only = self.roles, self.halves.half_only
        hello = Hello(
            roles.initial_hash(self.placement, half_only),
            size(self.data.train),
            size(self.data.validation),
            size(self.data.test),
            frozen=not self.placement.learns_before_the_cut,
            half_only=half_only,
            base_hash=roles.base_hash(self.placement),
        )
        return self.training.stamped(Answer(hello=hello))

    def obey(self, order: Order, round_trip_ms: float = 0.0) -> Iterator[Answer]:
        """`round_trip_ms` is that of the exchange which this order ends."""
        for answer in self._answers(order):
            if self.settings.profiler:
                answer.latency_ms = self.profiler.next_latency_ms(round_trip_ms)
            elif self.settings.scheduler != "off":
                answer.latency_ms = float(round_trip_ms)
            yield self.training.stamped(answer)
        if self.is_idle:
            self.on_idle()

    def _answers(self, order: Order) -> Iterator[Answer]:
        if order.reply is not None and self.scoring:
            yield self._go_on_scoring(order.reply)
        elif order.reply is not None:
            yield from self.training.take_reply(order.reply)
        self._take_news(order)
        if order.command in (VALIDATE, TEST):
            self.scoring = self._evaluate(order)
            yield self._go_on_scoring(None)
        elif order.command == TRAIN:
            self.training.start_turn(order)
        if order.command in (TRAIN, GO_ON):
            yield from self.training.go_on()

    def _take_news(self, order: Order) -> None:
        training, lanes = self.training, self.encoder.lanes
        if order.state is not None:  # this machine's torch drew other weights than the server's
            self.roles.load_initial(order.state)
            training.start_afresh()
        if order.keep:
            self.keeping.keep(order.keep, training.snapshot())
        if order.weights is not None:
            unpack = self.placement.sent_format.unpack
            training.take_weights(unpack(lanes, "download", order.weights, training.state.base))
        if order.codecs is not None:
            lanes.switch(order.codecs)

    # Validation and the test.

    def _go_on_scoring(self, reply: Batch | None) -> Answer:
        answer, is_last = self.scoring.send(reply)
        if is_last:
            self.scoring = None
        return answer

    def _evaluate(self, order: Order) -> Any:
        """Yields each answer, and whether it is the last. It is sent the server's replies."""
        phase = "test" if order.command == TEST else "validation"
        model, dataset = self._model_to_score(order), getattr(self.data, phase)
        indices, tally = self._sample(phase, size(dataset)), Tally()
        report: dict[str, Any] = {}
        # With a party's half, its activations would give its columns away.
        is_kept_here = self.member.is_joined and self.roles.is_vertical
        if phase == "test" and self.roles.clients_differ and not is_kept_here:
            report["own"] = model.own, None if self._is_secret(model.method) else model.method
        self.encoder.lanes.restart("evaluation")
        if order.server_half is not None or not self.roles.splits:
            self._score_here(order, model, phase, indices, tally)
        elif len(indices):
            step = self.halves.evaluation_size
            parts = deque(indices[start : start + step] for start in range(0, len(indices), step))
            while parts:
                answer, labels = self._send_part(order, model, phase, parts.popleft())
                if not (parts or self.roles.client_scores):
                    answer.report = report or None
                    yield answer, True
                reply = yield answer, False
                if self.roles.client_scores:
                    self._score_output(order, model, phase, reply, labels, tally)
        if phase == "test" and tally.count and not self.member.hides_labels:
            report |= {"predictions": tally.predictions, "labels": tally.labels}
        result = Score(score(self.halves.task, tally), tally.loss)
        yield Answer(score=result, report=report or None), True

    def _model_to_score(self, order: Order) -> Snapshot:
        model = self.training.snapshot()
        if order.command == VALIDATE:
            self.keeping.validated = order.epoch, model
            return model
        kept = self.keeping.kept[1] if self.keeping.kept else model
        return kept if order.weights is None else kept._replace(shared=model.shared)

    def _is_secret(self, state: dict[str, Any]) -> bool:
        """What a joined client's method has drawn or learned may be the very key of a defence."""
        if not (self.member.is_joined and state):
            return False
        return pack_tree(state) != pack_tree(first_state(self.roles.method, self.halves.device))

    def _sample(self, phase: str, count: int) -> np.ndarray:
        """A joined client shuffles its test, since an example's place may tell which it is."""
        drawer = self.roles.drawer(self.member.index)
        indices = evaluation_sample(self.settings, drawer, phase, count)
        if self.member.is_joined and phase == "test" and not self.roles.is_vertical:
            return np.random.default_rng(secrets.randbits(128)).permutation(indices)
        return indices

    def _path(self, order: Order, model: Snapshot) -> Path:
        path = Path(self.roles, self.placement, self.member.name, order.epoch)
        return path.with_client(model, size(self.data.train))

    def _score_here(
        self, order: Order, model: Snapshot, phase: str, indices: np.ndarray, tally: Tally
    ) -> None:
        path = self._path(order, model)
        lanes = self.encoder.lanes
        served = self.placement.served_format
        if order.server_half is not None:
            half = served.unpack(lanes, "download", order.server_half, served.initial)
            path.with_server(Snapshot(half, self.placement.first_personal, {}))
        with path.drawing(self.member.index, phase, 0):
            path.score(tally, getattr(self.data, phase), indices, lanes, self.training.on_progress)
        self.work.add(path.take_flops())

    def _send_part(
        self, order: Order, model: Snapshot, phase: str, part: np.ndarray
    ) -> tuple[Answer, Any]:
        path = self._path(order, model)
        with path.drawing(self.member.index, phase, int(part[0])):
            inputs, labels = self.halves.fetch(getattr(self.data, phase), part)
            whole = {"activation": path.activation(inputs)}
        self.work.add(path.take_flops())
        messages = [whole]
        if not self.roles.client_scores:
            messages = in_batches(whole | {"labels": labels}, len(labels), self.settings.batch_size)
        batches = [self.encoder.pack_batch("evaluation", each, "activation") for each in messages]
        return Answer(batches=batches), labels

    def _score_output(
        self, order: Order, model: Snapshot, phase: str, reply: Batch, labels: Any, tally: Tally
    ) -> None:
        path, output = self._path(order, model), self.encoder.unpack("evaluation", reply.items)
        with path.drawing(self.member.index, phase, "output", tally.count):
            path.finish(tally, 0, moved(output["output"], self.halves.device), labels)
        self.work.add(path.take_flops())

    def saved(self) -> SavedClient:
        lanes = self.encoder.lanes.saved()
        return SavedClient(self.training.saved(), lanes, self.keeping, self.profiler.step)

    def restore(self, saved: SavedClient) -> None:
        self.training.state, self.keeping = saved.training, saved.keeping
        self.profiler.step = saved.latencies
        if saved.lanes:
            self.encoder.lanes.restore(saved.lanes)
