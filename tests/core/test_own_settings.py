"""Keywords of a user's task, method, rule or scheduler are settings like any other."""

import shlex
from pathlib import Path

import pytest
import torch

import fslkit
from fslkit import lab
from fslkit.cli import main
from fslkit.settings import Settings, names, resolve_settings
from fslkit.settings.core import CoreSettings
from fslkit.split import Choice
from fslkit.split.methods import SplitFed

PLUGIN = """
from pathlib import Path
import torch
from torch import nn
from torch.utils.data import TensorDataset
import fslkit
from fslkit.split import Task
from fslkit.split.methods import SplitFed

def sums(width: int = 8, layers=(4, 4), bias=True, cut: str = "here", folder: Path = Path("f")):
    assert type(layers) is tuple and isinstance(cut, str) and isinstance(folder, Path)
    data = [TensorDataset(x, x.sum(dim=1, keepdim=True)) for x in torch.randn(2, 60, 3)]
    server = nn.Sequential(nn.Linear(width, sum(layers)), nn.Linear(sum(layers), 1, bias))
    return Task(nn.Linear(3, width), server, data, nn.functional.mse_loss)

class Scaled(SplitFed):
    def __init__(self, scale=1):
        self.scale = scale

    def server_step(self, server, message):
        return {"gradient": super().server_step(server, message)["gradient"] + self.scale}

def halfway(vectors, weights, current, share: float = 0.5):
    return current.lerp(weights @ vectors, share)

fslkit.register_task("sums", sums)
fslkit.register_method("scaled", Scaled)
fslkit.register_averaging("halfway", halfway)
"""
SMALL = {"epochs": 1, "local_steps": 2, "threads": 1, "plugins": ["mine.py"], "task": "sums"}


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    for kind in names.REGISTERED:
        monkeypatch.setitem(names.REGISTERED, kind, {})


def test_a_keyword_a_flag_a_file_and_a_process_agree():
    given = {"width": 3, "layers": [1, 2], "bias": False, "cut": "2", "scale": -0.5, "share": 0.1}
    named = SMALL | {"method": "scaled", "averaging": "halfway"}
    first = fslkit.train(**named, **given, out="a")
    assert first.task.server[0].weight.shape == (3, 3) and first.task.server[1].bias is None
    flags = "--width 3 --layers 1,2 --no-bias --cut 2 --scale=-0.5 --share 0.1 --plugins mine.py"
    flags += " --task sums --method scaled --averaging halfway --epochs 1 --local-steps 2"
    main(["train", *flags.split(), "--threads", "1", "--out", "b"])
    main(["train", "--config", "a/settings.toml", "--engine", "processes", "--out", "c"])
    record = fslkit.provenance.load_model("a")[1]
    words = shlex.split(record.provenance.reproducibility.reproduction_command)
    main(words[1:])
    hashes = {fslkit.load_run(out).summary["weights_hash"] for out in ("b", "c", words[-1])}
    assert hashes == {first.summary["weights_hash"]}
    assert fslkit.train(**named, **given | {"share": 0.9}).summary["weights_hash"] not in hashes


def test_they_are_sweep_axes():
    sweep = {"settings": SMALL, "grid": {"width": [2, 8], "averaging": ["mean", "halfway"]}}
    results = lab.run_sweep(sweep, "out", workers=1)
    assert set(results["status"]) == {"finished"} and results["weights_hash"].nunique() == 4
    run = fslkit.load_run(Path("out", results["folder"][0], "run"))
    assert run.settings.width == run.task.client.out_features == 2


def test_who_gets_the_settings(train, toy):
    seen = []

    def note(*values):
        seen.append(values)
        return toy()

    train(task=lambda width=8: note(width))
    train(task=lambda anything, width=8: note(anything.seq_len, width), seq_len=5, width=2)
    train(task=lambda settings=None: note(settings.cut))
    train(task=lambda seed=9, data="mine", hidden_size=3: note(seed, data, hidden_size), seed=4)
    assert seen == [(8,), (5, 2), (2,), (4, "mine", 3)]


def test_the_tasks_settings_are_not_the_cores():
    moved = Settings.model_fields.keys() - CoreSettings.model_fields.keys()
    assert {"seq_len", "cut", "timezone", "image_model"} < moved


def test_a_users_log_has_no_rain(train, toy):
    assert "RainFlag" not in train(task=toy()).steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 3}, "Unknown setting 'widht'. Did you mean 'width'"),
        ({"learning_rate": 0.1}, "'learning_rate'. Did you mean 'lr'"),
        ({"beta": 1, "resume": True}, "If a plugin declared it, give plugins again"),
        ({"width": "wide"}, "Setting width='wide': should be a valid integer"),
        ({"method": "scald"}, "Did you mean 'scaled'"),
        ({"method": "scaled", "scale": float("nan")}, "Setting scale=nan"),
        ({"averaging": "halfwya"}, "Did you mean 'halfway'"),
        ({"method": SplitFed, "engine": "processes"}, "method must be a name.*register_method"),
        ({"method": type("M", (SplitFed,), {"__init__": lambda self, rho=1: None})}, "keyword rho"),
        ({"method": print}, "subclass of fslkit.split.Method"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ValueError, match=message):
        fslkit.train(**SMALL | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cut": 3}, "cut has no effect: your task has made its own cut"),
        ({"data": "days.csv"}, "data has no effect"),
        ({"plugins": ["mine.py"], "scale": 2}, "scale has no effect"),
        ({"method": "local", "averaging": "median"}, "averaging has no effect"),
    ],
)
def test_a_setting_that_nothing_reads_gets_a_warning(train, toy, settings, message):
    with pytest.warns(UserWarning, match=message):
        train(task=toy(), **settings)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_preset_or_a_stored_file_gets_none(train, toy):
    train(task=toy(), preset="lean")
    train(config=train(**SMALL).path / "settings.toml")
    train(task=lambda settings: toy(), cut=3)


def test_a_changed_setting_stops_a_resume(train, cut_short):
    cut_short("a", **SMALL | {"epochs": 4, "method": "scaled", "scale": 0.1})
    with pytest.raises(ValueError, match="scale was 0.1 and is now 1"):
        train(out="a", resume=True, **SMALL | {"epochs": 4, "method": "scaled", "scale": 1})


def test_a_run_resumes_whose_keyword_was_no_setting_then(train, cut_short):
    cut_short("a", **SMALL | {"epochs": 4})
    stored = Path("a/settings.toml")
    stored.write_text(stored.read_text().replace("width = 8\n", ""))
    assert train(out="a", resume=True, **SMALL | {"epochs": 4}).status == "finished"


def test_a_rule_that_sees_the_global_weights_is_called_once_a_round(train, toy):
    calls = []

    def old(vectors, weights):
        calls.append(vectors.shape[1])
        return weights @ vectors

    def new(vectors, weights, current):
        calls.append(current)
        return current

    task = toy()
    train(task=task, method="splitfed_v1", averaging=old, epochs=1)
    assert calls == [30, 47]
    train(task=task, method="splitfed_v1", averaging=new, epochs=1)
    initial = torch.nn.utils.parameters_to_vector(
        [*task.client.parameters(), *task.server.parameters()]
    )
    assert len(calls) == 3 and torch.equal(calls[2], initial)


class Heavy:
    def __init__(self, inertia=0.5):
        self.inertia, self.velocity = inertia, 0.0

    def __call__(self, vectors, weights, current):
        self.velocity = self.inertia * self.velocity + weights @ vectors - current
        return current + self.velocity


@pytest.mark.parametrize("rule", [Heavy, Heavy(0.9)])
def test_a_registered_rule_starts_each_run_afresh_and_resumes(toy, rule):
    fslkit.register_averaging("heavy", rule)
    assert fslkit.check_method("splitfed", task=toy(), averaging="heavy").resumes


def test_a_scheduler_by_name(train, toy):
    fslkit.register_scheduler("fixed", lambda seen, mode="int8": Choice(codec=mode))
    run = train(task=toy(), scheduler="fixed", mode="float16")
    assert run.steps["CompressionMode"].iloc[-1] == "float16"


@pytest.mark.parametrize("kind", ["task", "method", "scheduler", "averaging"])
def test_a_built_in_name_cannot_be_taken(kind):
    with pytest.raises(ValueError, match="cannot name a new"):
        getattr(fslkit, f"register_{kind}")(next(iter(names.BUILT_IN[kind])), SplitFed)


def test_opening_a_run_never_runs_its_plugins():
    fslkit.train(**SMALL, out="a")
    names.REGISTERED["task"].clear()
    with pytest.warns(UserWarning, match="Register it"):
        assert fslkit.load_run("a").task is None
    with pytest.raises(ValueError, match="task sums, which is not registered"):
        fslkit.predict("a", torch.ones(1, 3))


def test_a_server_chooses_no_path():
    from fslkit._launch.joining import offered_settings
    from fslkit.split.coordinator import shared_settings

    assert "folder" not in shared_settings(resolve_settings(**SMALL, folder="secret"))
    chosen = offered_settings('{"task": "sums", "folder": "secret", "width": 2}', {}, None)
    assert (chosen.folder, chosen.width) == (Path("f"), 2)


def test_files_as_people_save_them():
    Path("empty.toml").touch()
    with pytest.warns(UserWarning, match="empty.toml holds no settings"):
        resolve_settings("empty.toml")
    Path("pasted.toml").write_text("epochs\xa0= 3", encoding="utf-8")
    with pytest.raises(ValueError, match="no-break spaces"):
        resolve_settings("pasted.toml")
    with pytest.raises(ValueError, match="Setting data=''"):
        resolve_settings(data="")
