"""Clients with dropout compute side by side, and draw what they would have drawn in turns."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fslkit.settings import resolve_settings
from fslkit.split.model import halves, randomness
from fslkit.split.model.layers import repeatably
from fslkit.split.plan import make_plan


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


DROPPING = {
    "layers": [nn.Dropout(), nn.Linear(6, 6), nn.AlphaDropout()],
    "a function": [Applying(functional.dropout)],
    "attention": [
        nn.Unflatten(1, (3, 2)),
        nn.TransformerEncoderLayer(2, 1, 4, batch_first=True),
        nn.Flatten(),
    ],
}
OTHERS = {
    "noise": [nn.Dropout(), Applying(lambda values: values + torch.randn_like(values))],
    "a checkpoint": [Applying(lambda x: checkpoint(functional.dropout, x, use_reentrant=False))],
}


@pytest.mark.parametrize("name", DROPPING | OTHERS)
def test_only_plain_dropout_goes_without_turns(toy, name):
    plan = make_plan(resolve_settings(task=toy(*(DROPPING | OTHERS)[name])))
    assert plan.roles.halves.only_drops == (name in DROPPING)


@pytest.mark.parametrize("method", ["splitfed", "fedavg"])
@pytest.mark.parametrize("name", DROPPING)
def test_the_weights_are_those_of_taking_turns(train, toy, monkeypatch, name, method):
    settings = {"task": toy(*DROPPING[name]), "method": method, "keep": "last"}
    side_by_side = train(**settings).summary["weights_hash"]
    monkeypatch.setattr(halves, "draws_only_for_dropout", lambda action: False)
    assert train(**settings).summary["weights_hash"] == side_by_side


def test_two_clients_are_in_their_forward_passes_at_once(train, toy):
    both, met = threading.Barrier(2, timeout=20), []

    def meet(values):
        if len(values) == 7:  # a training batch, and no rehearsal
            met.append(both.wait())
        return values

    task = toy(nn.Dropout(), Applying(meet), nn.Dropout(), clients=2)
    task.evaluation_batch_size = 5
    train(task=task, method="fedavg", batch_size=7, epochs=1, local_steps=2)
    assert len(met) == 4


def test_the_generator_of_mps_is_seeded_and_put_back(monkeypatch):
    stand_in = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: stand_in)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    before, drawn = stand_in.get_state(), []
    for step in (1, 1, 2):
        with randomness.Draws(0, step):
            drawn.append(torch.rand(1, generator=stand_in).item())
    assert drawn[0] == drawn[1] != drawn[2]
    assert torch.equal(stand_in.get_state(), before)


def test_cudnn_repeats_only_while_a_run_lasts():
    cudnn = torch.backends.cudnn
    with repeatably(torch.device("cuda")):
        assert (cudnn.deterministic, cudnn.allow_tf32) == (True, False)
    assert (cudnn.deterministic, cudnn.allow_tf32) == (False, True)
