"""Scoring a vertical model: every party sends its activations, and the server has the labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslkit.split.evaluation import Path, through_codec
from fslkit.split.memory import first_state
from fslkit.split.model.examples import evaluation_sample, fetch, size
from fslkit.split.model.learner import NO_WEIGHTS, Weights
from fslkit.split.model.nests import Nest, as_float32
from fslkit.split.model.scoring import Tally, scored
from fslkit.split.party import Snapshot
from fslkit.split.peers import COMMON, Peer, Scoring
from fslkit.split.validation import Evaluation, Own, Validation
from fslkit.split.vertical.roles import HOLDER, VerticalRoles
from fslkit.split.vertical.steps import check_activation
from fslkit.split.wire.lanes import Lanes
from fslkit.split.wire.protocol import Answer, Batch, Order


class JointPath(Path):
    """The server's end, and in `parties` the ends of those who are at hand."""

    roles: VerticalRoles

    def __init__(self, roles: VerticalRoles, epoch: int) -> None:
        super().__init__(roles, roles.deepest, "", epoch)
        self.halves, self.parties = roles.halves, dict[str, Path]()
        self.lanes: Lanes | None = None  # with none, nothing is lost at the cut

    def activation(self, inputs: Nest) -> Tensor:
        """From each party's inputs, by its name."""
        activations = {
            name: through_codec(self.lanes)(path.activation(inputs[name]), None)
            for name, path in self.parties.items()
            if name in inputs
        }
        return self.roles.parties.combine(activations | self.own(inputs))

    @torch.no_grad()
    def own(self, inputs: Mapping[Any, Nest]) -> dict[str, Tensor]:
        """The holder's activation, which crosses no cut."""
        if (name := self.roles.parties.holder) is None or name not in inputs:
            return {}
        return {name: as_float32(self.halves.run_client(self.ends[1].layers[HOLDER], inputs[name]))}


class VerticalValidation(Validation):
    """Until all have come, each party's activations wait in `tallies`, as its predictions."""

    roles: VerticalRoles

    def _is_better_there(self, peer: Peer, evaluation: Evaluation) -> bool:
        return False

    def take(self, peer: Peer, scoring: Scoring, answer: Answer) -> None:
        tally, count = scoring.tally, self.count(peer, scoring.phase)
        if bool(answer.batches) != bool(count):
            raise ValueError("its evaluation has not as many rows as it said")
        for batch in answer.batches:
            values = self.peers.encoder(peer).unpack_batch("evaluation", batch, "activation")
            check_activation(self.peers.placement(peer).halves, values.get("activation"))
            tally.predictions.append(values["activation"])
            tally.count += len(values["activation"])
            if tally.count > count:
                raise ValueError("it sent too many batches")
        if tally.count < count:
            return self.send(peer, Order(Batch()))
        evaluation, peer.scoring = self.state.open, None
        if evaluation and (evaluation.phase, evaluation.epoch) == (scoring.phase, scoring.epoch):
            evaluation.pending.remove(peer.index)
            evaluation.tallies[peer.index], peer.is_tested = tally, scoring.phase == "test"
            if peer.is_tested and "own" in (report := answer.report or {}):
                kept, method = report["own"]
                evaluation.owns[peer.index] = Own(Weights(*kept), method, NO_WEIGHTS)

    def is_complete(self, evaluation: Evaluation) -> bool:
        is_needed = self.roles.needs_everyone
        return not any(self.peers[index].live or is_needed for index in evaluation.pending)

    def close(self, evaluation: Evaluation) -> None:
        if evaluation.tallies:
            evaluation.scores[COMMON] = result = scored(self.task, self.joined(evaluation))
            for peer in (self.peers[index] for index in sorted(evaluation.tallies)):
                self.log.add_steps(peer, "validation", evaluation.epoch, [{"Loss": result[1]}], 0)
        evaluation.tallies = {}
        super().close(evaluation)

    def joined(self, evaluation: Evaluation, without: str | None = None) -> Tally:
        """Put the parties' activations together, and run the server's half on them."""
        dataset, tally = getattr(self.roles.labelled, evaluation.phase), Tally()
        sent = {
            self.peers[index].name: torch.cat(own.predictions).to(self.roles.halves.device)
            for index, own in evaluation.tallies.items()
            if own.count
        }
        indices = evaluation_sample(self.settings, 0, evaluation.phase, size(dataset))
        path = self.path_of(evaluation)
        for part in self._parts(len(indices)):
            with path.drawing("judge", int(part[0])):
                inputs, labels = fetch(self.task, dataset, indices[part])
                present = {name: own[part] for name, own in sent.items()}
                present |= path.own({self.roles.parties.holder: inputs})
                present.pop(without, None)  # type: ignore[arg-type]
                if present:
                    path.finish(
                        tally, 1, path.received(self.roles.parties.combine(present)), labels
                    )
        self.peers.work.add(path.take_flops())
        return tally

    def _parts(self, count: int) -> list[np.ndarray]:
        parts = math.ceil(count / self.roles.halves.evaluation_size)
        return np.array_split(np.arange(count), parts) if parts else []

    def path_of(self, evaluation: Evaluation) -> JointPath:
        path = JointPath(self.roles, evaluation.epoch)
        server = self.peers.end(evaluation.epoch, evaluation.weights)
        path.with_server(Snapshot(evaluation.common, NO_WEIGHTS, evaluation.method), server)
        return path

    def own_of(self, peer: Peer, evaluation: Evaluation) -> Own:
        """A simulation can look at a party that missed the test. A real one keeps its half."""
        if peer.index in evaluation.owns:
            return evaluation.owns[peer.index]
        if self.look_at:
            return Own(*self.look_at(peer), NO_WEIGHTS)
        has_state = first_state(self.roles.method, self.roles.halves.device)
        return Own(self.peers.placement(peer).first_kept, None if has_state else {}, NO_WEIGHTS)

    def examine(self, evaluation: Evaluation, with_codec: bool = True) -> dict[str, Tally]:
        """The experimenter's own scoring of the test rows, which costs no bytes or time."""
        path, dataset, tally = self.path_of(evaluation), self.roles.whole.test, Tally()
        path.lanes = Lanes(self.settings, 0) if with_codec else None
        for index, own in evaluation.owns.items():
            peer = self.peers[index]
            party = Path(self.roles, self.peers.placement(peer), peer.name, evaluation.epoch)
            snapshot = Snapshot(NO_WEIGHTS, own.kept, own.method or {})
            path.parties[peer.name] = party.with_client(snapshot, peer.examples["train"])
        with path.drawing("examination"):
            return {"": path.score(tally, dataset, np.arange(size(dataset)), None)}
