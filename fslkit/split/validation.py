"""The server's part in evaluation: it collects the clients' scores, and keeps the best model.

One evaluation is open at a time. Each client that it concerns takes part as soon as it is free, so
a slow one delays the score, and need not delay the training.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from fslkit.split.aggregation import Aggregator
from fslkit.split.evaluation import Path
from fslkit.split.log import Log
from fslkit.split.model.examples import size
from fslkit.split.model.learner import NO_WEIGHTS, Weights
from fslkit.split.model.nests import moved
from fslkit.split.model.randomness import panel
from fslkit.split.model.scoring import Scored, Tally, combine, scored
from fslkit.split.party import Snapshot
from fslkit.split.peers import Peer, Scoring
from fslkit.split.wire.lanes import Lanes
from fslkit.split.wire.protocol import TEST, VALIDATE, Answer, Batch, Order


@dataclass
class Own:
    """What one client's model has that the others' do not."""

    kept: Weights  # on the client
    method: dict[str, Any] | None  # the client's, unless a joined one keeps that to itself
    personal: Weights  # on the server


@dataclass
class Evaluation:
    """The model at one epoch, and how it scores."""

    epoch: int
    version: int
    weights: Weights  # the averaged layers
    common: Weights  # the server's
    method: dict[str, Any]  # the server's
    phase: str = "validation"
    received: Weights | None = None  # what the first client made of a lossy download of `weights`
    pending: set[int] = field(default_factory=set)  # clients that have yet to score it
    scores: dict[int, Scored] = field(default_factory=dict)
    owns: dict[int, Own] = field(default_factory=dict)
    tallies: dict[int, Tally] = field(default_factory=dict)  # in the test
    opened: float = field(default_factory=time.time)


@dataclass
class Evaluations:
    open: Evaluation | None = None
    best: Evaluation | None = None  # the one whose model is kept
    peak: Evaluation | None = None  # the one that scored highest
    last_epoch: int = 0  # of the last that was closed


class Validation:
    def __init__(
        self, aggregator: Aggregator, log: Log, send: Callable[[Peer, Order], None]
    ) -> None:
        self.aggregator, self.peers, self.roles = aggregator, aggregator.peers, aggregator.roles
        self.settings, self.task = self.roles.settings, self.roles.halves.task
        self.log, self.send, self.state = log, send, Evaluations()
        # A simulation can look at a client's own part of the model, for the test curve.
        self.look_at: Callable[[Peer], tuple[Weights, dict[str, Any]]] | None = None

    def present_model(self, epoch: int) -> Evaluation:
        self.peers.checks.settle()
        averaged = self.aggregator.state
        method = self.peers.party.state() if self.roles.crosses else {}
        return Evaluation(
            epoch, averaged.version, averaged.weights, self.peers.common.read(), method
        )

    def model_to_score(self, epoch: int) -> Evaluation:
        """With the clients' own parts, where the test curve needs them."""
        model = self.present_model(epoch)
        if self.look_at and self.roles.clients_differ and size(self.task.test):
            peers = [self.peers[index] for index in panel(self.settings, len(self.peers))]
            model.owns = {p.index: Own(*self.look_at(p), self._snapshot(p).own) for p in peers}
        return model

    def open(self, model: Evaluation) -> None:
        """While an earlier one is open, this epoch only gets its point of the test curve."""
        earlier = self.state.open
        if max(self.state.last_epoch, earlier.epoch if earlier else 0) >= model.epoch:
            return
        if earlier:
            return self._add_to_curve(model)
        clients = panel(self.settings, len(self.peers))
        model.pending = {i for i in clients if self.peers[i].examples.get("validation", 1)}
        self.state.open = model

    def open_test(self, epoch: int) -> None:
        """A client with nothing to score is sent nothing, unless its model is its own."""
        if self.state.open and self.state.open.phase == "test":
            return
        self.state.best = best = self.state.best or self.present_model(epoch)
        for peer in self.peers:
            peer.is_tested = not (self.roles.clients_differ or peer.examples.get("test", 1))
        pending = {peer.index for peer in self.peers if not peer.is_tested}
        self.state.open = replace(
            best, phase="test", pending=pending, scores={}, owns={}, tallies={}
        )

    def awaited(self) -> list[Peer]:
        pending = self.state.open.pending if self.state.open else ()
        return [self.peers[index] for index in sorted(pending)]

    def ask(self, peer: Peer) -> None:
        """Have the client score the open evaluation, if it is free and has yet to."""
        evaluation = self.state.open
        if evaluation is None or not peer.is_free or peer.index not in evaluation.pending:
            return
        order = Order(epoch=evaluation.epoch)
        self.tell_what_to_keep(peer, order)
        if evaluation.phase == "test":
            self._order_test(peer, evaluation, order)
        else:
            self._order_validation(peer, evaluation, order)
        peer.scoring = Scoring(evaluation.phase, evaluation.epoch, not self.roles.splits)
        if self.roles.splits and self._is_better_there(peer, evaluation):
            served = self._server_side(peer, evaluation, NO_WEIGHTS).shared
            order.server_half = self.peers.placement(peer).served_format.exact(served)
            peer.scoring.is_remote = True
        self.peers.encoder(peer).lanes.restart("evaluation")
        self.send(peer, order)

    def _order_validation(self, peer: Peer, evaluation: Evaluation, order: Order) -> None:
        """In the middle of its round, a client scores the weights that it started from."""
        order.command = VALIDATE
        if not peer.in_round:
            order.weights = self.aggregator.give(peer, evaluation.weights, evaluation.version)
        peer.keeping.validated = evaluation.epoch, (model := self._snapshot(peer))
        if evaluation.received is None and peer.version == evaluation.version:
            part = self.peers.placement(peer).sent_part
            evaluation.received = part.put(evaluation.weights, model.shared)

    def _order_test(self, peer: Peer, evaluation: Evaluation, order: Order) -> None:
        """The test uses exactly the kept weights. Those who validated them have them already."""
        order.command, placement = TEST, self.peers.placement(peer)
        wanted = placement.sent_part.take(evaluation.weights)
        if not (peer.keeping.kept and peer.keeping.kept[1].shared.same_as(wanted)):
            order.weights = placement.sent_format.exact(wanted)

    def tell_what_to_keep(self, peer: Peer, order: Order) -> None:
        """Before a client's model changes, it must hear whether that one is the best so far."""
        best, kept = self.state.best, peer.keeping.kept
        if best and not (kept and kept[0] == best.epoch):
            order.keep = best.epoch
            peer.keeping.keep(best.epoch, self._snapshot(peer))

    def _snapshot(self, peer: Peer) -> Snapshot:
        """The shared weights that the client has, and its personal layers here."""
        personal = self.peers.placement(peer).personal
        own = self.peers.part(peer, personal) if personal else NO_WEIGHTS
        return Snapshot(self.aggregator.base_of(peer), own, {})

    def count(self, peer: Peer, phase: str) -> int:
        limit = self.settings.validation_windows if phase == "validation" else math.inf
        return int(min(peer.examples[phase], limit))

    def _is_better_there(self, peer: Peer, evaluation: Evaluation) -> bool:
        """Send the server's half to the client, unless its activations are fewer bytes."""
        roles, count = self.roles, self.count(peer, evaluation.phase)
        if peer.half_only or self.task.is_too_large_for_clients:
            return False
        if roles.others or roles.deepest.personal or roles.defines("from_cut"):
            return False
        per_example = peer.payload / self.peers.batches(peer).size(peer.steps - 1)
        as_activations = (per_example or 4 * roles.halves.activation_values()) * count
        is_smaller = sum(t.nbytes for t in roles.deepest.served_format.initial) <= as_activations
        return count > 0 and (is_smaller or roles.client_scores)

    def _server_side(self, peer: Peer, evaluation: Evaluation, personal: Weights) -> Snapshot:
        shared, placement = evaluation.common, self.peers.placement(peer)
        if placement.averaged:
            pairs = zip(shared, placement.averaged_part.take(evaluation.weights), strict=True)
            shared = Weights(*(torch.cat([ours.to(its.device), its]) for ours, its in pairs))
        return Snapshot(shared, personal, evaluation.method)

    def _path(self, peer: Peer, evaluation: Evaluation, personal: Weights) -> Path:
        path = Path(self.roles, self.peers.placement(peer), peer.name, evaluation.epoch)
        server = self.peers.end(evaluation.epoch, evaluation.weights)
        return path.with_server(self._server_side(peer, evaluation, personal), server)

    def take(self, peer: Peer, scoring: Scoring, answer: Answer) -> None:
        """Take a score, or some activations."""
        evaluation, count = self.state.open, self.count(peer, scoring.phase)
        if evaluation and (evaluation.phase != scoring.phase or evaluation.epoch != scoring.epoch):
            evaluation = None  # it was away, and the others went on
        model = peer.keeping.kept if scoring.phase == "test" else peer.keeping.validated
        personal = model[1].own if model else self._snapshot(peer).own
        is_scored_here = count and not (scoring.is_remote or self.roles.client_scores)
        if answer.batches and not scoring.is_remote:
            reply = self._judge(
                peer, scoring, answer.batches, evaluation or self.present_model(0), personal
            )
            if not is_scored_here or scoring.tally.count < count:
                return self.send(peer, Order(reply))
        if is_scored_here and scoring.tally.count == count:
            result = scored(self.task, scoring.tally)
        elif answer.score and not is_scored_here:
            result = answer.score.value, answer.score.loss, count
        else:
            raise ValueError("its evaluation has no score, or not as many examples as it said")
        is_own_due = scoring.phase == "test" and self.roles.clients_differ
        if is_own_due and "own" not in (answer.report or {}):
            raise ValueError("its test comes without its personal layers")
        peer.scoring = None
        if evaluation:
            self._note(peer, evaluation, result, scoring.tally, answer.report or {}, personal)

    def _note(
        self,
        peer: Peer,
        evaluation: Evaluation,
        result: Scored,
        tally: Tally,
        report: Any,
        personal: Weights,
    ) -> None:
        self.log.add_steps(peer, evaluation.phase, evaluation.epoch, [{"Loss": result[1]}], 0)
        evaluation.pending.remove(peer.index)
        evaluation.scores[peer.index], peer.is_tested = result, evaluation.phase == "test"
        if "own" in report and peer.is_tested:
            evaluation.owns[peer.index] = Own(
                Weights(*report["own"][0]), report["own"][1], personal
            )
        if "predictions" in report:
            tally = Tally(report["predictions"], report["labels"], count=result[2])
        if evaluation.phase == "test" and tally.predictions:
            evaluation.tallies[peer.index] = tally

    def _judge(
        self,
        peer: Peer,
        scoring: Scoring,
        batches: list[Batch],
        evaluation: Evaluation,
        personal: Weights,
    ) -> Batch:
        """Run the server's side on a part of the client's examples."""
        tally, encoder, halves = scoring.tally, self.peers.encoder(peer), self.roles.halves
        in_a_part = math.ceil(halves.evaluation_size / self.settings.batch_size)
        most = 1 if self.roles.client_scores else in_a_part
        if len(batches) > most or tally.count >= self.count(peer, scoring.phase):
            raise ValueError("it sent too many batches")
        path, reply = self._path(peer, evaluation, personal), Batch()
        for batch in batches:
            values = moved(encoder.unpack_batch("evaluation", batch, "activation"), halves.device)
            if values.keys() != {"activation", *["labels"] * (not self.roles.client_scores)}:
                raise ValueError("its evaluation needs an activation and labels")
            with path.drawing(peer.index, "judge", tally.count):
                if self.roles.client_scores:
                    output = path.output(values["activation"])
                    reply.items = encoder.pack("evaluation", {"output": output})
                    tally.count += halves.evaluation_size
                else:
                    path.finish(tally, 1, path.received(values["activation"]), values["labels"])
        self.peers.work.add(path.take_flops())
        return reply

    def close_if_complete(self) -> None:
        evaluation = self.state.open
        if evaluation and evaluation.phase != "test" and self.is_complete(evaluation):
            self.close(evaluation)

    def is_complete(self, evaluation: Evaluation) -> bool:
        return not any(self.peers[index].live for index in evaluation.pending)

    def close(self, evaluation: Evaluation) -> None:
        state = self.state
        value, loss = combine(result for _, result in sorted(evaluation.scores.items()))
        row = {"score": value, "validation_loss": loss, "seconds": time.time() - evaluation.opened}
        self.log.epoch(evaluation.epoch).update(row)
        evaluation.weights = evaluation.received or evaluation.weights  # as they were scored
        self._add_to_curve(evaluation)
        state.open, state.last_epoch, evaluation.owns = None, evaluation.epoch, {}
        if state.peak is None or self._merit(evaluation) > self._merit(state.peak):
            state.peak = evaluation
        state.best = state.peak if self.settings.keep == "best" else evaluation

    def _merit(self, evaluation: Evaluation) -> tuple[int, float]:
        """With no score the loss decides, and with no validation data the latest wins."""
        value, loss = combine(result for _, result in sorted(evaluation.scores.items()))
        if value is not None:
            return 2, value if self.task.higher_is_better and self.task.metrics else -value
        return (0, evaluation.epoch) if loss is None else (1, -loss)

    @property
    def is_out_of_patience(self) -> bool:
        patience, peak = self.settings.patience, self.state.peak
        return bool(patience and peak and self.state.last_epoch - peak.epoch >= patience)

    # `Task.test`. No end of the federation could score that, so nothing here is billed.

    def _add_to_curve(self, evaluation: Evaluation) -> None:
        """The test curve is only written down, and decides nothing."""
        if size(self.task.test):
            scores = [scored(self.task, tally) for tally in self.examine(evaluation).values()]
            self.log.epoch(evaluation.epoch)["test_score"] = combine(scores)[0]

    def examine(self, evaluation: Evaluation, with_codec: bool = True) -> dict[str, Tally]:
        """Each personal model takes the whole test, under its client's name. One model takes it
        once, under "": where clients' ways over the cut differ, each has a part of it."""
        peers = [self.peers[index] for index in panel(self.settings, len(self.peers))]
        if self.roles.clients_differ:
            owns = evaluation.owns
            peers = [p for p in peers if p.index in owns and owns[p.index].method is not None]
        elif not (self.roles.others or self.roles.crosses):
            peers = peers[:1]
        every, tallies = np.arange(len(self.task.test)), dict[str, Tally]()
        parts = np.array_split(every, len(peers) or 1)
        for peer, part in zip(peers, parts, strict=False):
            owner, indices = (peer.name, every) if self.roles.is_personal else ("", part)
            path, lanes = self.whole_path(peer, evaluation), Lanes(self.settings, 0)
            with path.drawing("examination", peer.index):
                tally = tallies.setdefault(owner, Tally())
                path.score(tally, self.task.test, indices, lanes if with_codec else None)
        return tallies

    def whole_path(self, peer: Peer, evaluation: Evaluation) -> Path:
        own = evaluation.owns.get(peer.index, Own(NO_WEIGHTS, {}, NO_WEIGHTS))
        shared = self.peers.placement(peer).sent_part.take(evaluation.weights)
        path = self._path(peer, evaluation, own.personal)
        return path.with_client(
            Snapshot(shared, own.kept, own.method or {}), peer.examples.get("train", 0)
        )
