"""A round's clients as one stack, beside the same run with each client alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from fslkit.settings import Settings
from fslkit.split import ClientData, Task
from fslkit.split.methods import FedAvg
from fslkit.split.model.randomness import Batches
from fslkit.split.stacking import batches, choice
from fslkit.split.stacking.end import StackEnd

pytestmark = pytest.mark.filterwarnings("ignore:Setting local_steps has no effect")
SIZES = [23, 8, 1, 17, 16, 30, 9, 12]
PASSES = {"local_epochs": 2}
SGD = {"optimizer": "sgd", "lr": 0.1}


def points(seed, count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def federation(*layers, wrap=lambda data: data, kind=Task):
    """Its loss is no plain mean over examples, so a mask on each example's loss would not do."""
    torch.manual_seed(0)
    client = nn.Sequential(nn.Linear(4, 6), *layers, nn.Tanh())
    server = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2))
    data = [
        ClientData(wrap(points(n, size)), points(9, 5), points(10, 5))
        for n, size in enumerate(SIZES)
    ]
    return kind(client, server, data, nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])))


@pytest.fixture
def alone(train, monkeypatch):
    def run(**settings):
        with monkeypatch.context() as patch:
            patch.setattr(choice, "METHODS", ())
            return train(**settings)

    return run


def assert_the_same(stacked, alone):
    assert (stacked.summary["stacked"], alone.summary["stacked"]) == (True, False)
    weights = [load_file(run.path / "model.safetensors") for run in (stacked, alone)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    counts = [name for name in alone.summary if "bytes" in name or "flops" in name]
    for name in [*counts, "simulated_seconds", "windows", "rounds", "stale_updates", "events"]:
        assert stacked.summary[name] == alone.summary[name], name
    tables = [run.steps.drop(columns="Loss") for run in (stacked, alone)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    np.testing.assert_allclose(stacked.steps["Loss"], alone.steps["Loss"], rtol=1e-3, atol=1e-5)


VARIANTS = {
    "defaults": {},
    "passes": PASSES | SGD,
    "momentum and decay": PASSES | SGD | {"momentum": 0.9, "weight_decay": 0.1, "clip_norm": 0.1},
    "adam's decay, sampled": PASSES | {"weight_decay": 0.1, "clients_per_round": 6, "epochs": 4},
    "adamw, reset": PASSES | {"optimizer": "adamw", "weight_decay": 0.5, "reset_optimizer": True},
    "proximal, in long rounds": PASSES | SGD | {"proximal_mu": 0.5, "rho": 2, "epochs": 5},
    "personal": PASSES | SGD | {"personal": ["client.0"], "proximal_mu": 0.1},
    "links": PASSES | SGD | {"link": "mixed", "client_gflops": [1e-3, 1e-2], "record": 3},
    "a slow server": PASSES | SGD | {"server_gflops": 1e-3, "client_gflops": [1e-2, 1, 1e-3]},
    "codecs": SGD | {"sync_codec": "feedback+topk_int8", "topk_ratio": 1.0, "lr": 1e-4},
    "batches of one": SGD | {"batch_size": 1},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("method", ["fedavg", "scaffold", "merged", "splitfed_v1"])
def test_a_stack_gives_the_same_run(train, alone, method, variant):
    settings = {"task": federation(nn.Linear(6, 6)), "method": method} | VARIANTS[variant]
    assert_the_same(train(**settings), alone(**settings))


def test_stragglers_are_stacked_where_no_step_waits(train, alone):
    settings = {"task": federation(), "quorum": 0.5, "grace_seconds": 0, "epochs": 5} | SGD
    settings["client_gflops"] = [1e-3, 1e-2, 1e-2]
    stacked = train(**settings, method="fedavg")
    assert_the_same(stacked, alone(**settings, method="fedavg"))
    assert stacked.summary["stale_updates"] > 0
    assert not train(**settings, method="splitfed_v1").summary["stacked"]


@pytest.mark.parametrize("method", ["fedavg", "merged"])
def test_pictures_with_a_skew(train, alone, method):
    settings = {"task": "images", "image_model": "lenet", "method": method, "clients": 30}
    settings |= {"partition": "dirichlet", "clients_per_round": 7, "lr": 0.01, "optimizer": "sgd"}
    assert_the_same(train(**settings | PASSES), alone(**settings | PASSES))


def test_small_stacks_and_windows_and_datasets_of_any_kind(train, alone, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW_BYTES", 2500)
    settings = {"method": "fedavg"} | PASSES | SGD
    for task in (federation(), federation(wrap=list)):
        with monkeypatch.context() as patch:
            patch.setattr(choice, "FEWEST", 2)
            patch.setattr(choice, "STACK_BYTES_ON_A_CPU", 10_000)
            assert_the_same(train(task=task, **settings), alone(task=task, **settings))


def test_tied_and_frozen_weights(train, alone):
    twice, tied, frozen = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
    tied.weight = twice.weight
    settings = {"task": federation(twice, frozen, tied, twice), "method": "fedavg"} | PASSES | SGD
    assert_the_same(train(**settings), alone(**settings))


@pytest.mark.parametrize("method", ["fedavg", "merged"])
def test_one_call_takes_a_step_of_every_client(train, monkeypatch, method):
    sizes, step = [], StackEnd.step
    monkeypatch.setattr(StackEnd, "step", lambda end: (sizes.append(end.sizes), step(end)))
    train(task=federation(), method=method)
    assert sizes == [[8] * len(SIZES)] * 6


@pytest.mark.parametrize("rho", [1, 3])
@pytest.mark.parametrize("method", ["fedavg", "scaffold", "merged", "splitfed_v1"])
def test_a_resume_is_exact_and_either_way_can_go_on(
    train, alone, cut_short, tmp_path, monkeypatch, method, rho
):
    settings = {"task": federation(), "method": method, "epochs": 4, "rho": rho} | PASSES
    whole = train(**settings)
    for name in ("stacked", "alone"):
        cut_short(tmp_path / name, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(choice, "METHODS", ())
        cut_short(tmp_path / "begun alone", **settings)
    resumed = train(out=tmp_path / "stacked", resume=True, **settings)
    assert resumed.summary["weights_hash"] == whole.summary["weights_hash"]
    mixed = train(out=tmp_path / "begun alone", resume=True, **settings)
    assert_the_same(mixed, alone(out=tmp_path / "alone", resume=True, **settings))


class Centred(nn.Module):
    """It mixes a batch's examples, behind a gate that starts shut."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, values):
        return values - self.gate * values.mean(dim=0)


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, values):
        self.calls += 1
        return values if self.calls < 9 else 2 * values


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, values):
        return values + 0 * self.seen.add_(1)


class Branching(nn.Module):
    def forward(self, values):
        return values if values.sum() > 0 else -values


class Unused(nn.Linear):
    def forward(self, values):
        return values


class Mine(FedAvg):
    pass


class Logging(Task):
    def log_columns(self, outputs, labels):
        return {"ones": labels.sum()}


LAYERS = [
    Centred(),
    WarmingUp(),
    Counting(),
    Branching(),
    Unused(6, 6),
    nn.BatchNorm1d(6),
    nn.Dropout(),
]
UNSTACKED = {type(layer).__name__: {"task": federation(layer)} for layer in LAYERS} | {
    "mixing, in bfloat16": {"task": federation(Centred()), "precision": "bfloat16"},
    "few": {"clients_per_round": 5},
    "a subclass": {"method": Mine},
    "splitfed": {"method": "splitfed"},
    "an optimiser": {"optimizer": lambda parameters, lr: torch.optim.Adagrad(parameters, lr)},
    "buffered": {"buffer_size": 7},
    "private": {"dp_epsilon": 5.0},
    "columns": {"task": federation(kind=Logging)},
    "convolutions of 64": {
        "task": "images",
        "image_model": "lenet",
        "clients": 8,
        "batch_size": 64,
    },
}


@pytest.mark.parametrize("why", UNSTACKED)
def test_what_a_stack_would_get_wrong_or_slow_down_runs_alone(train, why):
    settings = {"task": federation(), "method": "fedavg", "epochs": 1} | UNSTACKED[why]
    assert train(**settings).summary["stacked"] is False


def spoilt(column, value):
    task = federation()
    task.clients[5].train.tensors[column][29] = value
    return task


@pytest.mark.parametrize("method", ["fedavg", "splitfed_v1", "splitfed", "u_shaped", "local_loss"])
def test_a_nan_is_traced_to_its_client_and_step(train, method):
    task = spoilt(0, torch.nan)
    drawn = Batches(Settings(batch_size=8, **PASSES), 5, 30)
    step = next(step for step in range(4) if 29 in drawn.indices(step))
    with pytest.raises(ValueError, match=f"Client 'client-5', step {step}: .*NaN"):
        train(task=task, method=method, **PASSES)


def test_an_error_inside_a_stack_names_its_client(train):
    with pytest.raises((IndexError, RuntimeError), match="Client 'client-5': .*out of bounds"):
        train(task=spoilt(1, 7), method="fedavg", **PASSES)


@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, nn.CrossEntropyLoss()])
def test_cross_entropy_is_masked_and_skips_its_own_labels_too(train, alone, loss):
    task = federation()
    task.loss, task.clients[4].train.tensors[1][::8] = loss, -100
    settings = {"task": task, "method": "fedavg"} | PASSES | SGD
    assert_the_same(train(**settings), alone(**settings))


def test_a_crowd_keeps_no_graph(train, alone, monkeypatch):
    monkeypatch.setattr("fslkit.split.plan.CROWD", 2)
    settings = {"task": federation(), "method": "merged"} | PASSES | SGD
    assert_the_same(train(**settings), alone(**settings))


@pytest.mark.parametrize("method", ["fedavg", "merged"])
def test_a_stack_computes_in_bfloat16(train, alone, method):
    settings = {"task": federation(), "method": method, "precision": "bfloat16"} | PASSES | SGD
    stacked, usual = train(**settings), alone(**settings)
    assert stacked.summary["stacked"]
    np.testing.assert_allclose(stacked.steps["Loss"], usual.steps["Loss"], rtol=0.05)


def test_a_scheduler_steers_stacked_clients_as_it_does_others(train, alone):
    settings = {"task": federation(), "method": "splitfed_v1", "preset": "published"}
    settings |= {"optimizer": "sgd", "lr": 1e-3, "link": "lte", "epochs": 4}
    stacked = train(**settings)
    assert_the_same(stacked, alone(**settings))
    assert stacked.steps["CompressionMode"].nunique() > 1
