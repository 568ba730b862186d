"""Every task and method on a device, beside the CPU. Nothing here needs a network."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from _federation import TINY, Federation, stations
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fslkit
from fslkit.compression.names import BUILT_IN as CODECS
from fslkit.settings.names import BUILT_IN
from fslkit.split import ClientData, Task

SMALL = {"epochs": 3, "local_steps": 2, "batch_size": 8, "validation_windows": 8, "keep": "last"}
# Adam would make a full step of a gradient that is only rounding.
SMALL |= {"optimizer": "sgd", "lr": 0.05, "precision": "float32", "threads": 2, "progress": False}
POINTS = torch.randn(410, 4, generator=torch.Generator().manual_seed(0))
TEXTS = [f"a {'very ' * n}{colour} cat" for n in range(10) for colour in ("red", "blue", "tan")]


def toy(*layers, clients="abc"):
    def build(settings=None):
        labels = (POINTS[:, 0] > POINTS[:, 1]).long()
        parts = map(TensorDataset, POINTS.split(23), labels.split(23))
        torch.manual_seed(0)
        client = nn.Sequential(nn.Linear(4, 8), *(layer() for layer in layers), nn.Tanh())
        server = nn.Sequential(nn.Linear(8, 8), *(layer() for layer in layers), nn.Linear(8, 2))
        data = {name: ClientData(*itertools.islice(parts, 3)) for name in clients}
        return Task(client, server, data, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])))

    return {"task": build}


def text(model, job):
    colours = [line.split()[-2] for line in TEXTS]
    columns = {"classify": {"text": TEXTS, "label": colours}, "continue": {"text": TEXTS}}
    table = pd.DataFrame(columns.get(job, {"prompt": TEXTS, "response": colours}))
    writes = {"max_new_tokens": 3, "test_prompts": 2} if job == "respond" else {}
    return {"task": "text", "text_model": model, "data": table, "clients": 2} | writes


def median_by_numpy(vectors, weights):
    return torch.from_numpy(np.median(vectors.numpy(), axis=0))


NORMED = toy(lambda: nn.BatchNorm1d(8))
MANY = toy(clients="abcdef")
STACKED = ("fedavg", "scaffold", "merged", "splitfed_v1")
PICTURES = {"task": "images", "image_model": "lenet"}
DP = {"dp_epsilon": 8.0, "dp_seed": 0}
TASKS = {
    "rain": {"data": stations("ab"), "hidden_size": 4, "seq_len": 4},
    "images": PICTURES,
    "table": {"task": "table"},
    "vertical table": {"task": "table", "data": "adult", "party_dropout": 0.0},
    "vertical images": PICTURES | {"partition": "columns", "clients": 2},
    "speech": {"task": "speech", "speech_model": "whisper", "cut": 1, "batch_size": 1},
    "classify": text("bert", "classify"),
    "continue": text("gpt2", "continue"),
    "respond": text("llama", "respond"),
}
FEDERATIONS = {name: toy() | {"method": name} for name in BUILT_IN["method"]} | {
    "running statistics": NORMED | {"sync_codec": "float16"},
    "personal": NORMED | {"personal": "norm", "method": "splitfed_v1", "keep": "best"},
    "cuts": toy() | {"cut": [1, 2, 3], "sync_codec": "float16"},
    "fedprox": toy() | {"method": "fedavg", "proximal_mu": 0.5, "rho": 2, "momentum": 0.9},
    "sampled": toy() | {"method": "scaffold", "clients_per_round": 2, "local_epochs": 1},
    "buffered": toy() | {"method": "fedavg", "buffer_size": 2, "client_gflops": [1e-3, 1, 2]},
    "stragglers": toy() | {"quorum": 0.5, "grace_seconds": 0, "client_gflops": [1e-3, 1, 2]},
    "in flight": toy() | {"in_flight": 2, "record": 2, "bottleneck": 3, "link": "lte"},
    "adam": toy() | {"optimizer": "adam", "lr": 0.01, "clip_norm": 0.01},
    "stacked adam": MANY | {"optimizer": "adamw", "lr": 0.01, "method": "fedavg"},
    "a user's rule": toy() | {"averaging": median_by_numpy},
    "dp": toy() | DP,
    "dp, fedavg": PICTURES | DP | {"method": "fedavg"},
    "dp, text": text("bert", "classify") | DP,
    "frozen text": text("bert", "classify") | {"method": "frozen"},
    "stacked pictures": PICTURES | {"method": "fedavg", "clients": 6, "partition": "dirichlet"},
}
FEDERATIONS |= {name: NORMED | {"averaging": name} for name in BUILT_IN["averaging"]}
FEDERATIONS |= {f"stacked {name}": MANY | {"method": name} for name in STACKED}
FEDERATIONS["stacked, uneven"] = MANY | {
    "method": "splitfed_v1",
    "link": "mixed",
    "local_epochs": 1,
}
FEDERATIONS["stacked, uneven"] |= {"clients": 7, "partition": "sizes", "proximal_mu": 0.1}
FEDERATIONS["stacked passes"] = FEDERATIONS["stacked, uneven"] | {"method": "scaffold"}
CASES = TASKS | FEDERATIONS
RANDOM = {
    "dropout": toy(nn.Dropout),
    "augmentation": PICTURES | {"image_crop": True, "image_flip": True},
    "hidden parties": {"task": "table", "data": "adult", "party_dropout": 0.3},
}


@pytest.fixture
def train(tmp_path, models):
    numbers = itertools.count()

    def run(settings, **changes):
        settings = SMALL | {"out": tmp_path / str(next(numbers))} | settings | changes
        for name in settings.keys() & {"text_model", "speech_model"}:
            settings[name] = models[settings[name]]
        if isinstance(settings.get("data"), pd.DataFrame):
            settings["data"].to_csv(file := tmp_path / "texts.csv", index=False)
            settings["data"] = file
        if "local_epochs" in settings:
            del settings["local_steps"]
        return fslkit.train(**settings)

    return run


def weights(run):
    return load_file(run.path / "model.safetensors")


def assert_alike(run, other, tolerance=2e-4):
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=10 * tolerance)
    for table, column in (("steps", "Loss"), ("history", "validation_loss")):
        ours, theirs = (getattr(each, table)[column] for each in (run, other))
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance)
    for name in ("bytes_total", "simulated_seconds", "windows"):
        assert run.summary[name] == pytest.approx(other.summary[name], rel=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_results_are_those_of_the_cpu(train, device, case):
    run = train(CASES[case], device=device)
    assert_alike(run, train(CASES[case], device="cpu"))
    assert run.summary["stacked"] == case.startswith("stacked")


def test_results_of_resnet(train, device, tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype=np.uint8)
    np.savez(file := tmp_path / "pictures.npz", images=pictures, labels=np.arange(60) % 2)
    settings = PICTURES | {"image_model": "resnet18", "data": file, "clients": 2}
    settings |= {"epochs": 1, "lr": 1e-4}
    assert_alike(train(settings, device=device), train(settings, device="cpu"), 2e-3)


@pytest.mark.parametrize("stage", CODECS)
def test_every_codec_takes_the_devices_tensors(train, device, stage):
    """Rounding may tip a value into the next level, so these agree less closely."""
    is_first = stage in ("feedback", "delta", "per_example", "noise", "align")
    codec = {"zstd": "float16+zstd", "entropy": "int4+entropy"}.get(
        stage, stage + "+int8" * is_first
    )
    codec, back = ("topk", "mask") if stage == "mask" else (codec, "int8")
    settings = toy() | {"codec": codec, "gradient_codec": back, "sync_codec": "feedback+int8"}
    assert_alike(train(settings, device=device), train(settings, device="cpu"), 0.02)


class Killed(Exception):
    pass


def kill(history):
    raise Killed


RESUMED = ["rain", "images", "vertical table", "classify", "scaffold", "merged", "splitfed_v1"]
RESUMED += ["frozen", "running statistics", "personal", "cuts", "fedprox", "sampled", "buffered"]
RESUMED += ["stragglers", "adam", "stacked adam", "dp", "fedadam", "fedavgm", *RANDOM]
RESUMED += ["stacked scaffold", "stacked, uneven"]


@pytest.mark.parametrize("case", RESUMED)
def test_a_run_repeats_across_a_resume(train, device, case, tmp_path):
    settings, out = (CASES | RANDOM)[case] | {"device": device}, tmp_path / "resumed"
    with pytest.raises(Killed):
        train(settings, out=out, checkpoint_seconds=0, progress=kill)
    resumed, whole = train(settings, out=out, resume=True), train(settings)
    if case == "classify":  # a card's attention adds up its gradients in any order
        assert_alike(resumed, whole)
    else:
        assert resumed.summary["weights_hash"] == whole.summary["weights_hash"]


NEW = {"rain": stations("a"), "images": np.zeros((2, 28, 28), np.uint8), "speech": "speech"}
NEW |= {"table": "heart", "vertical table": "adult", "splitfed": POINTS[:5]}
NEW |= dict.fromkeys(("classify", "continue", "respond"), TEXTS[:2])


@pytest.mark.parametrize("case", NEW)
def test_predictions_are_those_of_the_cpu(train, device, case):
    writing = {"max_new_tokens": 2} if case == "continue" else {}
    there, here = (train(CASES[case], device=name, epochs=1) for name in (device, "cpu"))
    found, wanted = (fslkit.predict(run, NEW[case], **writing) for run in (there, here))
    pd.testing.assert_frame_equal(found, wanted, rtol=2e-3, atol=2e-4)


def test_a_client_joins_a_server_on_the_device(device, tmp_path):
    settings = TINY | {"clients": 1, "device": device, "sync_codec": "int8"}
    federation = Federation(tmp_path / "served", **settings)
    try:
        federation.join(stations("a"), device=device)
        assert federation.result().status == "finished"
    finally:
        federation.stop()


@pytest.mark.parametrize("case", ["images", "stacked pictures", "stacked merged", "classify"])
def test_the_default_precision_trains_as_float32_does(train, device, case):
    usual, exact = (train(CASES[case], device=device, precision=p) for p in (None, "float32"))
    assert usual.summary["stacked"] == exact.summary["stacked"]
    np.testing.assert_allclose(usual.history["loss"], exact.history["loss"], rtol=0.1)


STEPS = ["rain", "images", "splitfed", "fedavg", "scaffold", "merged", "splitfed_v1", "u_shaped"]
STEPS += ["running statistics", "adam", "stacked adam", "stacked scaffold", "stacked merged"]


@pytest.mark.parametrize("case", STEPS)
def test_a_float32_step_never_waits_for_the_device(train, device, waits, case):
    settings = CASES[case] | {"device": device, "epochs": 1, "sync_codec": "float32"}
    short, long = (waits(lambda n=n: train(settings, local_steps=n)) for n in (2, 4))
    assert 0 < short == long
