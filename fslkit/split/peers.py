"""What the server knows of each client, and the layers that it runs for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fslkit.compression.per_example import MAX_BYTES
from fslkit.split.methods.ends import ServerEnd
from fslkit.split.model.checks import Checks
from fslkit.split.model.cost import Work
from fslkit.split.model.learner import Flattener, Learner, Weights, changing
from fslkit.split.model.randomness import MAX_STEPS_PER_EPOCH, Batches
from fslkit.split.model.scoring import Tally
from fslkit.split.party import Keeping, Party
from fslkit.split.placement import Placement
from fslkit.split.roles import Roles
from fslkit.split.schedulers import Steering
from fslkit.split.wire.encoding import Encoder, Values
from fslkit.split.wire.lanes import SavedLanes, is_per_example
from fslkit.split.wire.protocol import Answer, Batch, Order

COMMON = -1  # in place of a client's number: the layers that serve everyone


@dataclass
class Turn:
    """One epoch's steps of one client."""

    epoch: int
    last_step: int  # its count of steps at the end
    upload: bool
    trip: int = 0  # exchanges of the present step that are complete
    received: Values = field(default_factory=dict)  # in those
    is_waiting: bool = False  # for a joint step
    queued: list[Answer] = field(default_factory=list)  # that came meanwhile
    is_checked: bool = False  # whether a step of it has been seen to cross the cut rightly


@dataclass
class Scoring:
    """A client's evaluation in progress."""

    phase: str
    epoch: int
    is_remote: bool  # the client has both ends
    tally: Tally = field(default_factory=Tally)


@dataclass
class Kept:
    """Where each example crosses once: one client's messages, as they came."""

    messages: dict[int, Batch] = field(default_factory=dict)  # by step
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by example: step and row
    validation: list[list[Batch]] = field(default_factory=list)
    size: int = 0  # bytes


@dataclass(eq=False)
class Peer:
    index: int
    name: str
    examples: dict[str, int] = field(default_factory=dict)  # by phase; empty until its hello
    per_epoch: int = 1  # steps
    frozen: bool = False  # it said that it needs no gradients
    half_only: bool = False  # it cannot run the server's layers
    needs_initial: bool = False  # it drew other initial weights
    live: bool = False  # nobody waits for a client that is away
    turn: Turn | None = None
    scoring: Scoring | None = None
    is_tested: bool = False  # or has nothing to test
    steps: int = 0
    payload: int = 0  # bytes of its last step's first message
    reported: dict[int, dict[str, Any]] = field(default_factory=dict)  # columns, by step
    kept: Kept = field(default_factory=Kept)
    # Its weights.
    base: Weights | None = None  # exactly what it last received; None for the initial ones
    origin: Weights | None = None  # the federation's at that time
    version: int = 0  # the count of averagings at that time
    needs_exact: bool = False  # its next download is no difference
    in_round: bool = False  # it has trained since then, and has yet to upload
    trained: int = 0  # on so many examples
    keeping: Keeping = field(default_factory=Keeping)
    # Under dp_epsilon: each noise multiplier and sample rate that it has had, with its steps.
    spent: list[tuple[float, float, int]] = field(default_factory=list)

    @property
    def is_free(self) -> bool:
        return self.live and not (self.turn or self.scoring)

    @property
    def may_train(self) -> bool:
        """A turn can follow right behind an evaluation that takes just one answer."""
        return self.live and not self.turn and (not self.scoring or self.scoring.is_remote)

    def rest_of_epoch(self) -> range:
        return range(self.steps, self.steps - self.steps % self.per_epoch + self.per_epoch)


@dataclass
class SavedPeers:
    peers: list[Peer]
    lanes: dict[int, SavedLanes]
    steerings: dict[int, dict[str, Any]]
    learners: dict[int, tuple[Weights, list[dict[str, Any]], list[Tensor | None]]]
    method: dict[str, Any]


class Peers:
    """A client's codecs, scheduler and layers here are made when it first needs them.

    `limit` is the most values that the server decodes from one message.
    """

    def __init__(self, roles: Roles, limit: int) -> None:
        self.roles, self.settings, self.limit = roles, roles.settings, limit
        self.all: list[Peer] = []
        self.sizes: dict[str, int] = {}  # training examples, by name
        self.outgoing: list[tuple[Peer, Order]] = []
        self.work, self.checks = Work(), Checks()
        self.party = Party(roles, roles.served, self.work, "server")
        names = roles.deepest.common if roles.deepest.own else None
        self.common = Learner(self.party.layers, self.settings, names)
        self.learners = {COMMON: self.common}
        self.encoders: dict[int, Encoder] = {}
        self.steerings: dict[int, Steering] = {}
        self.unsteered = Steering(self.settings)  # it checks the scheduler, and stands in for none

    def __iter__(self) -> Iterator[Peer]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def __getitem__(self, index: int) -> Peer:
        return self.all[index]

    def add(self, name: str) -> Peer:
        self.all.append(Peer(len(self.all), name))
        return self.all[-1]

    def placement(self, peer: Peer) -> Placement:
        return self.roles.placement(peer.name)

    def batches(self, peer: Peer) -> Batches:
        return Batches(self.settings, self.roles.drawer(peer.index), peer.examples["train"])

    def encoder(self, peer: Peer) -> Encoder:
        if peer.index not in self.encoders:
            halves = self.placement(peer).halves
            own = self.roles.method, peer.index, self.limit, self.checks
            self.encoders[peer.index] = Encoder(halves, *own)
        return self.encoders[peer.index]

    def steering(self, peer: Peer) -> Steering:
        if self.unsteered.scheduler is None:
            return self.unsteered
        if peer.index not in self.steerings:
            self.steerings[peer.index] = Steering(self.settings)
        return self.steerings[peer.index]

    def learner(self, peer: Peer | None) -> Learner:
        """The common layers, with this client's own in their places."""
        if peer is None or not (self.placement(peer).own or self.roles.deepest.own):
            return self.common
        if peer.index not in self.learners:
            placement, present = self.placement(peer), changing(self.common.layers)
            initial = changing(placement.served)
            pairs = zip(placement.common, self.roles.deepest.common, strict=True)
            layers = self.roles.halves.copy(
                placement.served, {id(initial[name]): present[common] for name, common in pairs}
            )
            self.work.watch(layers)
            common = self.common if self.common.named else None
            self.learners[peer.index] = Learner(layers, self.settings, placement.own, common)
        return self.learners[peer.index]

    def part(self, peer: Peer, names: list[str]) -> Weights:
        """Some of the layers that are this client's own."""
        view = self.learners[peer.index].layers if peer.index in self.learners else None
        return Flattener(self.placement(peer).served if view is None else view, names).read()

    def end(
        self, epoch: int, weights: Weights, peer: Peer | None = None, kind: Any = ServerEnd
    ) -> Any:
        """The `server` that the method is handed."""
        halves = self.placement(peer).halves if peer else self.roles.halves
        end = kind(halves, self.party.method, self.learner(peer), epoch, self.sizes, weights.vector)
        end.client, end._checks = peer.name if peer else None, self.checks
        return end

    def run(self, hook: str, end: ServerEnd, *arguments: Any, key: int = 0) -> Any:
        return self.party.run(hook, end, *arguments, keys=(end.epoch, end.client or "", key))

    def take_sizes(self, peer: Peer, counts: tuple[int, int, int]) -> None:
        """A client that comes back with more or less data starts its epoch again."""
        examples = dict(zip(("train", "validation", "test"), counts, strict=True))
        examples["train"] = max(examples["train"], 1)
        steps = Batches(self.settings, peer.index, examples["train"]).per_epoch
        if steps > MAX_STEPS_PER_EPOCH:
            raise ValueError(
                f"its epoch has {steps:,} steps, and the limit is {MAX_STEPS_PER_EPOCH:,}. "
                "Raise batch_size, or lower local_epochs"
            )
        self._check_memory(peer, examples["train"])
        if steps != peer.per_epoch:
            peer.steps = peer.steps // peer.per_epoch * steps
        peer.examples, peer.per_epoch, self.sizes[peer.name] = examples, steps, examples["train"]

    def _check_memory(self, peer: Peer, examples: int) -> None:
        """Say at the start if `per_example` cannot hold all clients' examples."""
        settings = self.settings
        specs = settings.codec, settings.gradient_codec or settings.codec
        if not (self.roles.splits and (lanes := sum(map(is_per_example, specs)))):
            return
        sizes = self.sizes | {peer.name: examples}
        values = (
            n * self.roles.placement(name).halves.activation_values() for name, n in sizes.items()
        )
        if (needed := 4 * lanes * sum(values)) > MAX_BYTES:
            raise ValueError(
                f"with it, per_example would remember {needed >> 20:,} MiB at each end, and the "
                f"limit is {MAX_BYTES >> 20:,}. Set bottleneck, or choose another codec"
            )

    def saved(self) -> SavedPeers:
        learners = {
            owner: (learner.read(), learner.optimizer_state(), learner.gradients())
            for owner, learner in self.learners.items()
        }
        lanes = {index: encoder.lanes.saved() for index, encoder in self.encoders.items()}
        steerings = {index: steering.saved() for index, steering in self.steerings.items()}
        return SavedPeers(self.all, lanes, steerings, learners, self.party.state())

    def restore(self, saved: SavedPeers) -> None:
        self.all, self.encoders = saved.peers, {}
        self.sizes.update({peer.name: peer.examples["train"] for peer in self if peer.examples})
        for index, lanes in saved.lanes.items():
            self.encoder(self[index]).lanes.restore(lanes)
        for index, steering in saved.steerings.items():
            self.steering(self[index]).restore(steering)
        for owner, (weights, optimizer, gradients) in saved.learners.items():
            learner = self.learner(None if owner == COMMON else self[owner])
            learner.write(weights)
            learner.load_optimizer_state(optimizer)
            learner.add_gradients(gradients)
        self.party.memory.restore(saved.method)
