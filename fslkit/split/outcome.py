"""A finished run's kept weights, predictions and summary."""

import copy
import itertools
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fslkit._store.models import CROSSING, EVERYONE, SHARED, Model
from fslkit.split.coordinator import Coordinator
from fslkit.split.evaluation import Path
from fslkit.split.model.examples import (
    evaluation_sample,
    join_batches,
    located,
    origins,
    rows,
    size,
)
from fslkit.split.model.learner import NO_WEIGHTS, Flattener, changing
from fslkit.split.model.randomness import Draws, panel
from fslkit.split.model.scoring import (
    Scored,
    Tally,
    beside,
    combine,
    measure,
    metric_names,
    own_name,
    score,
    scored,
)
from fslkit.split.model.task import ClientData, Task
from fslkit.split.party import Snapshot
from fslkit.split.peers import Peer
from fslkit.split.predicting import ThroughTheCut
from fslkit.split.privacy.accounting import NO_GUARANTEE, delta_for, protects, spending, unaccounted
from fslkit.split.roles import Roles, added
from fslkit.split.server import Server
from fslkit.split.state import pack_tree
from fslkit.split.validation import Evaluation, Own
from fslkit.split.vertical.validation import VerticalValidation
from fslkit.split.wire.lanes import Lanes

WITHOUT_CODEC = "test_score_without_codec"
Tests = dict[str, tuple[Scored, Tally | None, Any]]  # by client; the last is its Dataset, if known


def _test_of(server: Server) -> Evaluation:
    assert server.validation.state.open is not None
    return server.validation.state.open


def kept_models(server: Server) -> tuple[dict[str, Model], dict[str, Tensor]]:
    """The kept weights by owner: the one model, or each tested client's own. With them, what the
    method's hooks at the cut need."""
    roles, test = server.roles, _test_of(server)
    if isinstance(server.validation, VerticalValidation):
        return _kept_parties(server.validation, test)
    peers = [server.peers[index] for index in sorted(test.owns)]
    if not roles.clients_differ:
        peers = list(server.peers)[: None if roles.crosses else 1]
    if not peers:
        raise RuntimeError("Every client was lost for good, and their models with them.")
    models, crossings = dict[str, Model](), {}
    copies = {
        own: roles.halves.shared.copy((roles.halves.model, own.held, own.served))
        for own in roles.placements
    }
    for peer in peers:
        model, held, served = copies[placement := server.peers.placement(peer)]
        own = test.owns.get(peer.index, Own(NO_WEIGHTS, {}, NO_WEIGHTS))
        Flattener(held, placement.sent).write(placement.sent_part.take(test.weights))
        Flattener(held, placement.kept).write(own.kept)
        Flattener(served, placement.common).write(test.common)
        Flattener(served, placement.averaged).write(placement.averaged_part.take(test.weights))
        Flattener(served, placement.personal).write(own.personal)
        personal = {changing(held)[name].data_ptr() for name in placement.kept}
        personal |= {changing(served)[name].data_ptr() for name in placement.personal}
        for name, tensor in roles.halves.stored(model).items():
            kept = models.setdefault(_owner(roles, peer, tensor.data_ptr() in personal), {})
            kept[name] = kept[name] if name in kept else tensor.clone()
        if roles.crosses:
            crossings[peer.name] = _crossing(held, served, own)
    if models.keys() == {EVERYONE}:  # only layers of the method's own are personal
        models = {peer.name: copy.deepcopy(models[EVERYONE]) for peer in peers}
    return models, _packed(roles, test, crossings)


def _kept_parties(
    validation: VerticalValidation, test: Evaluation
) -> tuple[dict[str, Model], dict[str, Tensor]]:
    """One model, of the server's layers and every party's half."""
    roles, crossings = validation.roles, {}
    held = {name: placement.held for name, placement in roles.others.items()}
    model, held, served = roles.halves.shared.copy((roles.halves.model, held, roles.served))
    Flattener(served).write(test.common)
    for peer in validation.peers:
        own = validation.own_of(peer, test)
        Flattener(held[peer.name]).write(own.kept)
        crossings[peer.name] = _crossing(held[peer.name], served, own)
    return {SHARED: dict(roles.halves.stored(model))}, _packed(roles, test, crossings)


def _crossing(held: nn.ModuleDict, served: nn.ModuleDict, own: Own) -> dict[str, Any]:
    ends = {"held": dict(added(held).state_dict()), "served": dict(added(served).state_dict())}
    return copy.deepcopy(ends) | {"method": own.method}


def _packed(roles: Roles, test: Evaluation, crossings: dict[str, Any]) -> dict[str, Tensor]:
    if not roles.crosses:
        return {}
    crossing = {
        "name": type(roles.method).__name__,
        "epoch": test.epoch,
        "method": test.method,
        "cuts": {} if roles.is_vertical else dict(roles.cuts),
    }
    packed = bytearray(pack_tree(crossing | {"clients": crossings}))
    return {CROSSING: torch.frombuffer(packed, dtype=torch.uint8)}


def _owner(roles: Roles, peer: Peer, is_personal: bool) -> str:
    if roles.method.pools or not roles.is_personal:
        return SHARED
    return peer.name if is_personal or not roles.method.averages else EVERYONE


def first_model(models: dict[str, Model]) -> Model:
    return models.get(EVERYONE, {}) | next(m for owner, m in models.items() if owner != EVERYONE)


def starting_point(roles: Roles, clients: dict[str, ClientData]) -> dict[str, Any]:
    """What the first weights, and simple rules, score on the examples that validation used.

    Users' own metrics may not expect an untrained model, and a pretrained one is slow to score.
    """
    task, scores, named = roles.halves.task, [], list(clients.items())
    rules: defaultdict[str, list[Scored]] = defaultdict(list)
    is_scored = task._is_vetted and not (
        roles.halves.is_pretrained or roles.crosses or roles.is_vertical
    )
    own, path = roles.deepest, Path(roles, roles.deepest, "", 1)
    if is_scored and named:
        first = (
            own.sent_part.take(roles.initial),
            Flattener(own.served, own.common + own.averaged).read(),
        )
        path.with_client(Snapshot(first[0], own.first_kept, {}))
        path.with_server(Snapshot(first[1], own.first_personal, {}))
    for index in panel(roles.settings, len(named)) if is_scored else ():
        examples = named[index][1].validation
        chosen = evaluation_sample(roles.settings, index, "validation", size(examples))
        with path.drawing(index, "validation", 0):
            scores.append(scored(task, path.score(Tally(), examples, chosen, None)))
        for name, value in task._baselines_on(examples, chosen).items():
            rules[name].append((value, 0.0, len(chosen)))
    return {
        "untrained_validation_score": combine(scores)[0],
        "validation_baselines": {name: combine(own)[0] for name, own in rules.items()},
    }


def test_results(
    server: Server, clients: dict[str, ClientData]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A row per test example, and the metrics over all of them: `Task.test`'s, or the clients'."""
    roles, task, test = server.roles, server.roles.halves.task, _test_of(server)
    if isinstance(server.validation, VerticalValidation):
        return _joint_results(server.validation, test, is_simulated=bool(clients))
    own: Tests = {
        peer.name: (
            test.scores.get(peer.index, (None, math.nan, 0)),
            test.tallies.get(peer.index),
            clients[peer.name].test if clients else None,
        )
        for peer in server.peers
        if peer.is_tested
    }
    table, summary = _gathered(task, own)
    if not size(task.test):
        summary |= _further_results(server, own, table)
        return table, summary | _codec_results(server, clients, summary["test_score"])
    by_client, personal = {n: own[n][0][0] for n in own if own[n][0][2]}, summary["test_score"]
    table, summary = _gathered(task, examined := _examined(server, with_codec=True))
    summary |= _further_results(server, examined, table)
    if by_client or not roles.is_personal:
        summary["test_score_by_client"] = by_client
    if by_client and roles.is_personal:
        summary["personal_test_score"] = personal
    codecs = (
        sorted({Lanes(roles.settings, 0).name("evaluation_codec")} - {"float32"})
        if roles.splits
        else []
    )
    plain = _gathered(task, _examined(server, with_codec=False))[1] if codecs else summary
    return table, summary | {"test_codecs": codecs, WITHOUT_CODEC: plain["test_score"]}


def _further_results(server: Server, tests: Tests, table: pd.DataFrame) -> dict[str, Any]:
    """What the task finds by using the kept model as `predict` would. It may add to `table`."""
    roles, test = server.roles, _test_of(server)
    peers = {peer.name: peer for peer in server.peers if peer.is_tested}

    def model_of(owner: str) -> Task:
        path = server.validation.whole_path(peers.get(owner) or next(iter(peers.values())), test)
        task = copy.copy(roles.halves.task)
        task.client = ThroughTheCut(path, task.client)
        task.server = path.ends[roles.splits].layers["server"]
        return task

    datasets = {name: data for name, (_, tally, data) in tests.items() if tally and tally.count}
    with torch.no_grad(), Draws(roles.settings.seed, "predict"):
        scores, columns = roles.halves.task._further_scores(datasets, model_of)
    for name, values in columns.items():
        table[name] = values
    return scores


def _joint_results(
    validation: VerticalValidation, test: Evaluation, is_simulated: bool
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The parties' activations also tell how the model does without each of them."""
    roles, task = validation.roles, validation.task
    if roles.needs_everyone and test.pending:
        lost = validation.peers[min(test.pending)].name
        raise RuntimeError(f"Party {lost!r} was lost for good before the test.")
    tally = validation.joined(test)
    table, summary = _gathered(task, {"": (scored(task, tally), tally, roles.labelled.test)})
    without = {name: score(task, validation.joined(test, name)) for name in roles.parties.names}
    lanes = [validation.peers.encoder(validation.peers[index]).lanes for index in test.tallies]
    codecs = sorted({own.name("evaluation_codec") for own in lanes} - {"float32"})
    plain = None if codecs else summary["test_score"]
    if codecs and is_simulated:
        plain = score(task, validation.examine(test, with_codec=False)[""])
    summary |= {"test_score_by_client": {}, "test_score_without_party": without}
    table = table.drop(columns="client", errors="ignore")
    return table, summary | {"test_codecs": codecs, WITHOUT_CODEC: plain}


def _codec_results(
    server: Server, clients: dict[str, ClientData], test_score: float | None
) -> dict[str, Any]:
    """The test went through the cut's codec, as in use. A model file is used without one."""
    test, tally = _test_of(server), Tally()
    tested = [server.peers[index] for index in sorted(test.scores)] if server.roles.splits else []
    codecs = {server.peers.encoder(peer).lanes.name("evaluation_codec") for peer in tested} - {
        "float32"
    }
    if not codecs or not clients:  # a real server has no test examples
        return {"test_codecs": sorted(codecs), WITHOUT_CODEC: None if codecs else test_score}
    for peer in tested:
        path, dataset = server.validation.whole_path(peer, test), clients[peer.name].test
        with path.drawing(peer.index, "test", 0):
            path.score(tally, dataset, np.arange(size(dataset)), None)
    return {"test_codecs": sorted(codecs), WITHOUT_CODEC: score(server.roles.halves.task, tally)}


def _examined(server: Server, with_codec: bool) -> Tests:
    task = server.roles.halves.task
    tallies = server.validation.examine(_test_of(server), with_codec)
    return {owner: (scored(task, tally), tally, task.test) for owner, tally in tallies.items()}


def _gathered(task: Task, tests: Tests) -> tuple[pd.DataFrame, dict[str, Any]]:
    mean_score, loss = combine(result for result, _, _ in tests.values())
    summary: dict[str, Any] = dict.fromkeys(metric_names(task))
    summary |= {"test_loss": loss, "metric": [*metric_names(task), "loss"][0]}
    summary["test_score_by_client"] = {name: result[0] for name, (result, _, _) in tests.items()}
    whole = {
        name: (tally, data) for name, (_, tally, data) in tests.items() if tally and tally.count
    }
    if not whole:
        return pd.DataFrame(), summary | _from_scores_alone(task, mean_score, bool(tests))
    predictions = join_batches(
        [batch for tally, _ in whole.values() for batch in tally.predictions]
    )
    labels = join_batches([batch for tally, _ in whole.values() for batch in tally.labels])
    values, undefined = measure(task, predictions, labels)
    columns = beside(task.tabulate(predictions, labels), ["client"])
    listed = _identities([data for _, data in whole.values()], len(labels))
    table = listed.rename(columns=lambda name: own_name(name, [*columns, "client"])).assign(
        **columns
    )
    table["client"] = [name for name, (tally, _) in whole.items() for _ in range(tally.count)]
    summary = {name: value for name, value in summary.items() if name not in metric_names(task)}
    metric, value = next(iter(values.items()), ("loss", loss))
    return table, values | summary | {"metric": metric, "test_score": value, "undefined": undefined}


def _identities(datasets: list[Any], count: int) -> pd.DataFrame:
    """A joined client says nothing of which example is which."""
    if datasets[0] is None:
        return pd.DataFrame(index=range(count))
    places = [place for data in datasets for place in located(data, np.arange(len(data)))]
    runs = [list(run) for _, run in itertools.groupby(places, lambda place: id(place[0]))]
    tables = [rows(run[0][0], np.concatenate([inner for _, inner in run])) for run in runs]
    return pd.concat(_agreeing(tables), ignore_index=True)


def recorded_examples(server: Server, clients: dict[str, ClientData]) -> dict[str, list[Tensor]]:
    """Which examples each recorded tensor came from. Batches follow from the seed, unless they
    are secret, or a real client's."""
    if not clients or server.settings.dp_epsilon:
        return {}

    def examples(client: int, first: int, last: int | None = None) -> Tensor:
        peer = server.peers[client]
        steps, batches = range(first, last or first + 1), server.peers.batches(peer)
        found = [origins(clients[peer.name].train, batches.indices(step)) for step in steps]
        together = np.concatenate([np.zeros(0, int), *found])
        return torch.from_numpy(together if last is None else np.unique(together))

    kept = server.log.state.tensors
    names = [name for name in kept if name.endswith("steps")]
    return {
        n.replace("steps", "examples"): [examples(*at.tolist()) for at in kept[n]] for n in names
    }


def _from_scores_alone(task: Task, mean_score: float | None, has_tests: bool) -> dict[str, Any]:
    """The mean of the clients' scores is not the score of all their examples, and has its own name.

    They do agree for the loss and for accuracy, which are themselves means over examples.
    """
    why = "there are no test examples, or no client reported its predictions"
    undefined = dict.fromkeys(
        metric_names(task), why if has_tests else "no client was there for the test"
    )
    results = {"test_score": mean_score, "undefined": undefined}
    if mean_score is None or not undefined:
        return results
    metric = metric_names(task)[0]
    if metric != "accuracy":
        metric = f"mean_client_{metric}"
    undefined.pop(metric, None)
    return results | {"metric": metric, metric: mean_score}


def _agreeing(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Where clients give a column different types, text is what one file can hold."""
    kinds = {(name, dtype.kind) for table in tables for name, dtype in table.dtypes.items()}
    mixed = [name for name, count in Counter(name for name, _ in kinds).items() if count > 1]
    return [table.astype({name: str for name in mixed if name in table}) for table in tables]


def run_summary(coordinator: Coordinator) -> dict[str, Any]:
    server, log, task = coordinator.server, coordinator.log, coordinator.plan.task
    best, averaged = server.validation.state.best, server.aggregator.state
    assert best is not None
    flops = coordinator.flops_by_client()
    return {
        "validation_score": combine(result for _, result in sorted(best.scores.items()))[0],
        "best_epoch": best.epoch,
        "higher_is_better": bool(task.higher_is_better and task.metrics),
        "epochs": log.state.finished,
        "clients": len(server.peers),
        "stacked": coordinator.is_stacked,
        "windows": log.state.windows,
        "train_seconds": coordinator.train_seconds,
        "simulated_seconds": float(log.history()["simulated_seconds"].iloc[-1]),
        "client_flops": sum(flops.values(), 0.0),
        "flops_by_client": flops,
        **log.bytes_summary(),
        "rounds": averaged.version,
        "partial_rounds": averaged.partial,
        "stale_updates": averaged.stale,
        "events": log.state.events,
        "untested_clients": [peer.name for peer in server.peers if not peer.is_tested],
    } | ({"privacy": _privacy(coordinator)} if coordinator.plan.privacy else {})


def _privacy(coordinator: Coordinator) -> dict[str, Any]:
    server = coordinator.server
    task = coordinator.plan.task
    is_simulated = bool(coordinator.plan.clients)
    roles, settings = server.roles, server.settings
    clients = {
        peer.name: spending(peer.spent, delta_for(settings.dp_delta, peer.examples["train"]))
        for peer in server.peers
        if peer.spent
    }
    is_secret = settings.dp_seed is None
    has_scores = any(
        peer.examples.get("validation") or peer.examples.get("test") for peer in server.peers
    )
    return {
        "epsilon": max(client["epsilon"] for client in clients.values()),
        "delta": max(client["delta"] for client in clients.values()),
        "guarantee": is_secret,
        "protects": protects(task, roles.method, roles.splits) if is_secret else NO_GUARANTEE,
        "clients": clients,
        "unaccounted": unaccounted(
            task,
            server.settings,
            is_simulated,
            has_scores or size(task.test) > 0,
            coordinator.extras()[0],
        ),
    }
