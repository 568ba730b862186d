"""The federation's weights: handing them out, and making the next ones from the uploads."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fslkit.split.methods.ends import ServerEnd
from fslkit.split.methods.messages import Upload
from fslkit.split.model.learner import Weights
from fslkit.split.peers import Peer, Peers
from fslkit.split.rules import Averaging, mean
from fslkit.split.wire.encoding import Values
from fslkit.split.wire.protocol import Answer, Update


@dataclass
class Offer:
    """A client's upload, with what the server trained for it alone, in the federation's form."""

    client: int
    weights: Weights
    start: Tensor  # the vector that it began from
    version: int  # the count of averagings when it did
    examples: int
    has_vector: bool = True  # false: only its buffers came
    values: Values = field(default_factory=dict)  # the rest of the method's upload


@dataclass
class Averaged:
    weights: Weights
    version: int = 0  # averagings so far
    partial: int = 0  # those that lacked some of the clients, or of those sampled
    stale: int = 0  # uploads that started from older weights than the federation's
    offers: list[Offer] = field(default_factory=list)  # for the next averaging


class Aggregator:
    def __init__(self, peers: Peers) -> None:
        self.peers, self.roles, self.device = peers, peers.roles, peers.roles.halves.device
        self.state = Averaged(self.roles.initial)
        self.has_used_rule = False  # in the latest averaging
        held = len(self.roles.deepest.sent_part.take(self.state.weights).vector)
        sizes = [held, len(self.state.weights.vector) - held]
        self.averaging = Averaging(self.roles.settings, sizes[: 1 + bool(sizes[1])])

    def base_of(self, peer: Peer) -> Weights:
        return peer.base or self.peers.placement(peer).sent_format.initial

    def give(self, peer: Peer, weights: Weights, version: int) -> Update | None:
        """The download that brings a client to these weights, and a note of what it makes of it."""
        if peer.version == version:
            return None
        placement = self.peers.placement(peer)
        lanes = self.peers.encoder(peer).lanes
        base = self.base_of(peer)
        form, part = placement.sent_format, placement.sent_part.take(weights)
        update = form.exact(part) if peer.needs_exact else form.pack(lanes, "download", part, base)
        peer.base = form.unpack(lanes, "echo download", update, base) if update.difference else part
        peer.origin, peer.version, peer.needs_exact = weights, version, False
        peer.in_round, peer.trained = False, 0
        return update

    def read_offer(self, peer: Peer, answer: Answer) -> Offer:
        """Decode an upload. Nothing is changed yet, since more of the answer may be refused."""
        placement = self.peers.placement(peer)
        encoder = self.peers.encoder(peer)
        base = self.base_of(peer)
        if answer.update is None:
            raise ValueError("its turn ends with no update")
        has_vector = answer.update.vector is not None
        if not has_vector and (placement.averaged or not self.roles.defines("upload")):
            raise ValueError('its upload has no float "weights", which this method needs')
        start = placement.sent_part.put(peer.origin or self.roles.initial, base)
        sent = placement.sent_format.unpack(encoder.lanes, "upload", answer.update, base)
        values = encoder.unpack("upload", answer.upload)
        weights = placement.sent_part.put(start, sent)
        began = start.vector.to(self.device)
        return Offer(peer.index, weights, began, peer.version, 0, has_vector, values)

    def add(self, peer: Peer, offer: Offer) -> None:
        if (placement := self.peers.placement(peer)).averaged:
            own = self.peers.part(peer, placement.averaged)
            offer.weights = placement.averaged_part.put(offer.weights, own)
        offer.examples, peer.trained, peer.in_round = peer.trained, 0, False
        self.state.offers.append(offer)

    def average(self, epoch: int, share: float = 1.0) -> None:
        """Whatever the method's `average` makes of the offers is the next weights.

        `share` is the part of the federation that they are, by which the default rule moves.
        """
        state, end = self.state, self.peers.end(epoch, self.state.weights)
        offers, state.offers = [offer for offer in state.offers if offer.examples], []
        if offers:
            self.has_used_rule = False
            end._rule = lambda uploads: self._apply_rule(end, uploads, share)
            uploads = list(map(self._as_upload, offers))
            shares = end._shares([(upload.client, upload.examples) for upload in uploads])
            vector = self._checked(self.peers.run("average", end, uploads, key=state.version))
            if not self.has_used_rule:
                share = self._without_the_rule(offers, shares, vector)
            state.weights = Weights(vector, self._buffers(offers, shares, share))
        state.stale += sum(offer.version < state.version for offer in offers)
        state.version += 1

    def _as_upload(self, offer: Offer) -> Upload:
        peer, device = self.peers[offer.client], self.device
        upload = Upload(self.peers.encoder(peer).as_message(offer.values))
        upload.client, upload.examples = peer.name, offer.examples
        upload.staleness, upload.start = self.state.version - offer.version, offer.start.to(device)
        if not self.roles.is_built_in:  # which might change it in place
            upload.start = upload.start.clone()
        if offer.has_vector:
            upload["weights"] = offer.weights.vector.to(device)
        return upload

    def _apply_rule(self, end: ServerEnd, uploads: list[Upload], share: float) -> Tensor:
        now, self.has_used_rule = self.state.weights.vector, True
        shares = end._shares([(upload.client, upload.examples) for upload in uploads])
        vectors = torch.stack([_rebased(upload, now) for upload in uploads])
        vector = self.averaging(vectors, torch.tensor(shares), now)
        return now.lerp(vector, share) if share < 1 else vector

    def _without_the_rule(self, offers: list[Offer], shares: list[float], vector: Tensor) -> float:
        """How far a method's own `average` went towards the offers' mean. Buffers go as far."""
        if self.roles.settings.averaging != "mean" and not self.state.version:
            why = f"the average of method {self.roles.name} does not call apply_rule"
            warnings.warn(f"Setting averaging has no effect: {why}.", stacklevel=1)
        now = self.state.weights.vector
        way = mean(_vectors(offers, self.device), torch.tensor(shares)) - now
        return ((vector - now) @ way / (way @ way)).nan_to_num(1.0).clamp(0, 1).item()

    def _checked(self, vector: Any) -> Tensor:
        with self.roles.naming("average"):
            if not isinstance(vector, Tensor) or vector.shape != self.state.weights.vector.shape:
                raise ValueError("return one vector, as long as server.global_weights.")
            if not torch.isfinite(vector).all():
                raise ValueError("it returned NaN or infinity.")
        return vector.detach().to(self.device, torch.float32, copy=True)

    def _buffers(self, offers: list[Offer], shares: list[float], share: float) -> Tensor:
        """Those that nobody changed stay exact."""
        if all(offer.weights.buffers is self.state.weights.buffers for offer in offers):
            return self.state.weights.buffers
        stacked = torch.stack([offer.weights.buffers for offer in offers])
        buffers = self.state.weights.buffers.clone()
        if (changed := (stacked != buffers).any(dim=0)).any():
            merged = self.averaging.buffers(stacked[:, changed], torch.tensor(shares).double())
            buffers[changed] = buffers[changed].lerp(merged, share)
        return buffers


def _rebased(upload: Upload, now: Tensor) -> Tensor:
    """The client's change, applied to today's weights. As in FedBuff, an old one counts less."""
    vector, start = upload["weights"].to(now.device), getattr(upload, "start", now).to(now.device)
    if not upload.staleness and (start is now or torch.equal(start, now)):
        return vector
    return now + (vector - start) / math.sqrt(1 + upload.staleness)


def _vectors(offers: list[Offer], device: torch.device) -> Tensor:
    return torch.stack([offer.weights.vector.to(device) for offer in offers])


def drift(offers: list[Offer], device: torch.device) -> float:
    """How far the clients have moved apart: their mean distance from their centre."""
    if not all(offer.has_vector for offer in offers):
        return math.nan
    vectors = _vectors(offers, device)
    return vectors.sub_(vectors.mean(dim=0)).norm(dim=1).mean().item()
