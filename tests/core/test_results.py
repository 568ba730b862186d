"""What the summary says is whole, says what it is, and keeps users' names apart from ours."""

import math

import numpy as np
import pytest
import torch
from _federation import TINY, stations

import fslkit
from fslkit.cli.report import print_report
from fslkit.lab import plot_run
from fslkit.provenance import load_model
from fslkit.split import Link
from fslkit.split.methods import SplitFed
from fslkit.split.model.cost import Work
from fslkit.split.model.nests import tensors_in
from fslkit.split.model.scoring import SUMMARY_KEYS

STEADY = Link(1000, 1000, 10)


def outage(train, toy, until):
    """A link that fails just as training ends, for longer than a client may be silent."""
    end = train(task=toy(), link=STEADY).summary["simulated_seconds"]
    return Link(1000, 1000, 10, outages=[(end, until)])


@pytest.mark.parametrize("who", ["a", "abc"])
def test_the_test_waits_out_an_outage(train, toy, who):
    links = dict.fromkeys("abc", STEADY) | dict.fromkeys(who, outage(train, toy, 500))
    steady, cut = train(task=toy(), link=STEADY), train(task=toy(), link=links)
    assert any("dropped" in event for event in cut.summary["events"])
    assert cut.summary["untested_clients"] == [] and cut.predictions.equals(steady.predictions)
    assert cut.summary["test_score"] == steady.summary["test_score"]


def test_whoever_never_comes_back_is_named(train, toy, capsys):
    run = train(task=toy(), link={"a": outage(train, toy, math.inf), "b": STEADY, "c": STEADY})
    assert run.summary["untested_clients"] == ["a"] and set(run.predictions["client"]) == {"b", "c"}
    print_report(run)
    assert "Test accuracy, without a\n" in capsys.readouterr().out


def test_partial_rounds_and_stale_updates_are_counted_and_told(train, toy, capsys):
    settings = {"task": toy(), "method": "fedavg", "epochs": 4, "link": {"a": Link(0.2, 0.2)}}
    hurried, patient = train(client_timeout=999, quorum=0.5, **settings), train(**settings)
    counts = ("rounds", "partial_rounds", "stale_updates")
    assert [patient.summary[name] for name in counts] == [4, 0, 0]
    assert hurried.summary["partial_rounds"] >= 3 and hurried.summary["stale_updates"] >= 1
    print_report(patient)
    assert "closed without" not in capsys.readouterr().out
    print_report(hurried)
    assert f"{hurried.summary['partial_rounds']} closed without" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["splitfed", "u_shaped", "local_loss"])
def test_a_lossy_run_has_a_score_with_its_codec_and_one_without(train, toy, method, capsys):
    run = train(task=toy(), method=method, codec="topk:ratio=0.1", epochs=20, server_lr=0.05)
    inputs, labels = (
        torch.cat([data.test.tensors[part] for data in toy().clients.values()]) for part in (0, 1)
    )
    plain = (run.task.server(run.task.client(inputs)).argmax(1) == labels).float().mean().item()
    assert run.summary["test_score_without_codec"] == plain != run.summary["test_score"]
    print_report(run)
    printed = capsys.readouterr().out
    assert f"{run.summary['test_score']:.3f}  through topk:ratio=0.1\n" in printed
    assert f"{plain:.3f}  with no codec" in printed


@pytest.mark.parametrize("settings", [{}, {"method": "fedavg", "codec": "int4"}])
def test_with_no_codec_at_a_cut_the_two_scores_are_one(train, toy, settings):
    summary = train(task=toy(), **settings).summary
    assert summary["test_codecs"] == []
    assert summary["test_score_without_codec"] == summary["test_score"]


def test_random_top_k_is_plain_top_k_in_evaluation(train, toy):
    def scores(codec):
        run = train(task=toy(), codec=codec, client_lr=0, server_lr=0)
        return run.summary["test_loss"], run.history["validation_loss"].iloc[-1]

    assert scores("randtopk:alpha=0.9") == scores("randtopk:alpha=0")


def test_each_station_has_its_own_model_whatever_it_is_called(train):
    data = stations(["central", "shared", "a", "a/b"])
    run = train(data=data, method="local", **TINY)
    both = run.predictions.merge(fslkit.predict(run, data), on=["station", "time"])
    assert set(both["station"]) == set(data)
    assert np.allclose(both["rain_probability_x"], both["rain_probability_y"], atol=1e-5)
    with pytest.raises(ValueError, match="a model per client"):
        fslkit.predict(run, stations("z"))
    with pytest.raises(ValueError, match="a model for each client"):
        train(data=data, init_from=run.path, **TINY)


def test_a_task_s_names_never_replace_ours_nor_ours_the_task_s(train, toy):
    task = toy()
    task.metrics = {"epochs": lambda outputs, labels: 0.25}
    task.tabulate = lambda predictions, labels: dict.fromkeys(
        ["client", "example"], labels.tolist()
    )
    task.log_columns = lambda outputs, labels: {"step": 0.5}
    task.extras = lambda: {"client/shared/0.bias": torch.ones(1)}
    run = train(task=task)
    assert (run.summary["epochs"], run.summary["own_epochs"]) == (2, 0.25)
    of_others = {"personal_test_score", "test_score_without_party", "matching"}
    assert run.summary.keys() == SUMMARY_KEYS - of_others | {"own_epochs"}
    assert list(run.predictions) == ["own_example", "own_client", "example", "client"]
    assert run.steps["step"].max() == 6 and run.steps["own_step"].max() == 0.5
    state = load_model(run.path)[0]
    assert len(state["client/shared/0.bias"]) == 6 and len(state["own_client/shared/0.bias"]) == 1


@pytest.mark.parametrize("method", ["splitfed", "central"])
def test_the_untrained_score_is_what_validation_gives_when_nothing_is_learnt(train, method):
    settings = TINY | {"data": stations("ab"), "clients": 3, "method": method}
    still, moved = (train(**settings, lr=rate) for rate in (1e-12, 0.3))
    untrained = moved.summary["untrained_validation_score"]
    assert untrained == pytest.approx(still.summary["validation_score"])
    assert untrained != pytest.approx(moved.summary["validation_score"])
    assert moved.history["epoch"].tolist() == [1, 2, 3]
    curve, no_skill, _ = plot_run(moved).axes[1].lines
    assert curve.get_xydata()[0].tolist() == [0, untrained]
    assert no_skill.get_ydata()[0] == moved.summary["validation_baselines"]["no_skill"]


def test_validation_has_baselines_of_its_own(train, station):
    """Rain falls in one stretch of the validation period, and persistence misses only its start."""
    weather = station(hours=300, rain=0.0)
    weather.loc[220:229, "rain"] = 1.0
    dates = {"validation_from": str(weather["time"][200]), "test_from": str(weather["time"][251])}
    run = train(**TINY | dates | {"data": {"a": weather}, "horizon": 1, "validation_windows": 99})
    expected = {"no_skill": 10 / 50, "persistence": 0.9 * 0.9 + 0.1 * 10 / 50}
    assert run.summary["validation_baselines"] == pytest.approx(expected)
    assert run.summary["baselines"] == {}


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.RNN, torch.nn.LSTM])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_a_recurrent_backward_pass_is_billed_once_by_whichever_output_it_comes(kind, used):
    layer, work = kind(3, 4), Work()
    work.watch(layer)
    outputs = tensors_in(layer(torch.ones(5, 2, 3)))
    forwards = work.take()
    sum(outputs[place].sum() for place in used).backward()
    assert work.take() == 2 * forwards > 0


@pytest.mark.parametrize("infinity", [float("inf"), torch.tensor(float("inf"))])
def test_an_infinite_column_stays_so_over_several_losses(train, toy, infinity):
    class Twice(SplitFed):
        def server_step(self, server, message):
            server.loss(message["activation"], message["labels"])
            return super().server_step(server, message)

    task = toy()
    task.log_columns = lambda outputs, labels: {"margin": infinity}
    steps = train(task=task, method=Twice).steps.query("phase == 'train'")
    assert set(steps["margin"]) == {float("inf")}
