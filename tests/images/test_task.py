"""The models, training and predicting."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import fslkit
from fslkit.cli import main
from fslkit.images import pictures
from fslkit.images.models import MODELS, Prepare, split_blocks
from fslkit.images.pixels import Shape
from fslkit.images.task import LAYOUT, image_task
from fslkit.provenance import load_model
from fslkit.settings import Settings, resolve_settings
from fslkit.split.plan import build_task, make_plan

QUICK = {"task": "images", "epochs": 1, "local_steps": 2, "batch_size": 8, "progress": False}


def built(**given):
    return build_task(resolve_settings(task="images", **given))


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters", "at_cut"),
    [
        ("lenet", (1, 28, 28), 10, 44_426, (256,)),
        ("lenet", (3, 32, 32), 10, 62_006, (400,)),
        ("cnn", (1, 28, 28), 10, 153_674, (1152,)),
        ("resnet18", (3, 32, 32), 10, 11_173_962, (64, 32, 32)),
        ("resnet18", (3, 224, 224), 1000, 11_689_512, (64, 56, 56)),
    ],
)
def test_the_models_have_their_known_sizes(name, shape, classes, parameters, at_cut):
    first, last = split_blocks(name, Shape(*shape), classes, 2)
    assert sum(p.numel() for p in nn.Sequential(*first, *last).parameters()) == parameters
    assert nn.Sequential(*first)(torch.zeros(1, *shape)).shape[1:] == at_cut


@pytest.mark.parametrize(("name", "blocks"), [("lenet", 5), ("cnn", 4), ("resnet18", 10)])
def test_every_cut_gives_the_same_model(name, blocks):
    side = max(MODELS[name][1], 8)
    inputs, outputs = torch.rand(2, 1, side, side), []
    for cut in range(blocks + 1):
        settings = Settings(task="images", data=None, image_model=name, cut=cut, image_size=side)
        task = build_task(settings)
        outputs.append(task.server(task.client(inputs)))
    assert all(torch.equal(outputs[0], other) for other in outputs)
    with pytest.raises(ValueError, match=f"Set cut from 0 to {blocks}"):
        built(image_model=name, cut=blocks + 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"image_model": "lenet", "image_size": 15}, "Set image_size to 16"),
        ({"image_classes": "cat"}, "image_classes"),
        ({"image_classes": "cat,cat"}, "different names"),
        ({"data": "nowhere"}, "no file or folder at nowhere"),
        ({"data": __file__}, "Give the folder of a data set"),
        ({"data": {"a": pd.DataFrame()}}, "data is the path"),
    ],
)
def test_bad_settings(given, message):
    with pytest.raises(ValueError, match=message):
        built(**given)


def test_inputs_are_standardised_by_the_training_data_alone():
    x = np.random.default_rng(0).integers(0, (50, 250, 1), (40, 8, 8, 3), np.uint8)
    y = np.arange(40) % 2
    np.savez("a.npz", x_train=x, y_train=y, x_test=255 - x, y_test=y)
    task = built(data="a.npz", cut=0)
    values = task.client(task.clients[0].batch(np.arange(40))[0])
    assert values.mean(dim=(0, 2, 3)).abs().max() < 1e-5
    assert values.std(dim=(0, 2, 3)).tolist() == pytest.approx([1, 1, 0], abs=1e-3)


def test_crop_and_flip_act_only_in_training():
    torch.manual_seed(0)
    dot = torch.zeros(500, 1, 16, 16)
    dot[:, 0, 6, 4] = 1

    def places(prepare):
        return {divmod(place, 16) for place in prepare(dot).flatten(1).argmax(dim=1).tolist()}

    assert places(Prepare(1)) == places(Prepare(1, True, True).eval()) == {(6, 4)}
    assert places(Prepare(1, flip=True)) == {(6, 4), (6, 11)}
    assert places(Prepare(1, crop=True)) == {(y, x) for y in range(4, 9) for x in range(2, 7)}


def test_crop_and_flip_repeat_with_the_seed(photos):
    both = {"data": photos(), "image_crop": True, "image_flip": True}
    runs = [fslkit.train(**QUICK | given) for given in (both, both, {"data": "photos"})]
    one, again, plain = (run.summary["weights_hash"] for run in runs)
    assert one == again != plain


def test_the_command_shows_its_data_and_validates_on_the_validation_folder(photos, capsys):
    for folder, count in (("training_set", 4), ("dev", 2), ("test_set", 1)):
        photos(f"set/{folder}", count=count)
    main(["train", "--task", "images", "--data", "set", "--epochs", "1", "--clients", "2"])
    assert capsys.readouterr().out.splitlines()[:5] == [
        "Clients, with their training examples: client-0 (6), client-1 (6)",
        "Classes: blue, green, red",
        "Examples: 12 training, 6 validation, 3 test",
        "Held out for validation: dev/",
        "Held out for test: test_set/",
    ]


def test_the_sample_is_learned():
    run = fslkit.train(data="fashion", epochs=2, progress=False)
    assert run.summary["accuracy"] > 0.7 and run.steps["client"].nunique() == 3
    table = fslkit.predict(run.path, "fashion")
    assert table["prediction"].tolist() == run.predictions["prediction"].tolist()
    right = (table["prediction"] == run.predictions["target"]).mean()
    assert right == pytest.approx(run.summary["accuracy"])


@pytest.mark.parametrize(("keep", "held_out"), [("best", 900), ("last", 0)])
def test_validation_data_is_held_out_only_if_needed(keep, held_out):
    clients = make_plan(resolve_settings(task="images", keep=keep)).clients.values()
    assert sum(len(data.train) for data in clients) == 6000 - held_out


@pytest.mark.parametrize(
    "given",
    [
        {"cut": 0},
        {"cut": 4},
        {"cut": 1, "codec": "int8", "bottleneck": 4},
        {"cut": 3, "method": "u_shaped"},
        {"method": "local_loss"},
        {"method": "fedavg", "image_model": "lenet"},
        {"method": "central"},
    ],
    ids=str,
)
def test_cuts_and_methods_train_and_load(photos, given):
    run = fslkit.train(data=photos(), **QUICK | given)
    shutil.copy(run.path / "model.safetensors", "alone.safetensors")
    table = fslkit.predict("alone.safetensors", "photos")
    pd.testing.assert_frame_equal(table, fslkit.predict(run, "photos"))


@pytest.mark.filterwarnings("ignore:The clients hold")
def test_clients_with_one_picture_train_under_batch_norm(photos):
    skew = {"clients": 4, "partition": "dirichlet", "dirichlet_alpha": 0.01, "keep": "last"}
    given = {"task": "images", "data": photos(count=4), "image_size": 8, "local_epochs": 1} | skew
    sizes = [len(data.train) for data in make_plan(resolve_settings(**given)).clients.values()]
    run = fslkit.train(image_model="resnet18", epochs=1, progress=False, **given)
    assert min(sizes) == 1 and run.summary["windows"] == sum(sizes) == 9


def test_lazy_reading_trains_the_same_weights(photos, monkeypatch):
    whole = fslkit.train(data=photos(), **QUICK)
    monkeypatch.setattr(pictures, "MAX_DECODED_BYTES", 0)
    lazy = fslkit.train(data="photos", **QUICK)
    assert lazy.summary["weights_hash"] == whole.summary["weights_hash"]


def test_predict_needs_only_the_model_file(photos, capsys):
    run = fslkit.train(data=photos(), **QUICK | {"epochs": 3})
    assert (run.predictions["file"].str.split("/").str[0] == run.predictions["target"]).all()
    model = shutil.copy(run.path / "model.safetensors", "alone.safetensors")
    shutil.rmtree("photos")
    new = photos("new", count=1)
    table = fslkit.predict(model, new)
    assert list(table) == ["file", "prediction", "probability"]
    assert table["file"].tolist() == ["blue/0.png", "green/0.png", "red/0.png"]
    assert table["prediction"].tolist() == ["blue", "green", "red"]

    def classes(data):
        return fslkit.predict(model, data)["prediction"].tolist()

    red = np.full((50, 40, 3), (220, 20, 20), np.uint8)
    np.save("red.npy", red[None])
    for data in (new / "red/0.png", red, torch.tensor(red).movedim(-1, 0)[None] / 255, "red.npy"):
        assert classes(data) == ["red"]
    with Image.open(new / "red/0.png") as opened:
        assert fslkit.predict(model, opened)["probability"][0] == pytest.approx(
            table["probability"][2]
        )
        assert classes([Image.new("RGB", (9, 5), "blue").quantize(), opened]) == ["blue", "red"]
    assert classes([new / "red", "new/blue/0.png"]) == ["red", "blue"]
    assert classes(built(data=new).clients[0]) == ["blue", "green", "red"]
    assert fslkit.load_run(run.path).task.class_names == ["blue", "green", "red"]

    main(["quantise", model, "--out", "small.safetensors"])
    capsys.readouterr()
    main(["predict", "small.safetensors", "new"])
    printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert printed["prediction"].tolist() == ["blue", "green", "red"]

    (new / "empty").mkdir()
    for data, message in (
        ("new/empty", "no pictures"),
        ("a.jpg", "no file"),
        (model, "no picture"),
    ):
        with pytest.raises(ValueError, match=message):
            classes(data)


def test_labels_beyond_the_classes_are_refused():
    task = image_task(Settings(data=None))
    assert task.unpack_labels(task.pack_labels(torch.tensor([0, 9])), 2).tolist() == [0, 9]
    for labels in ([0, 10], [-100, 0], [0.0, 1.0], [[0], [1]]):
        with pytest.raises(ValueError, match="10 classes"):
            task.unpack_labels(task.pack_labels(torch.tensor(labels)), 2)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"shape": [3, 99999, 9], "classes": ["a", "b"]}', '{"shape": [3, 9, 9]}']
)
def test_a_damaged_layout_is_refused(text):
    with pytest.raises(ValueError, match="layout is damaged"):
        image_task(Settings(data=None)).load_extras({LAYOUT: torch.tensor(list(text.encode()))})


def test_lean_has_a_bottleneck_wide_enough_for_ten_classes():
    run = fslkit.train(
        **QUICK | {"preset": "lean", "epochs": 4, "local_steps": 10, "batch_size": 32}
    )
    as_float32 = 2 * 4 * 1152 * run.summary["windows"]
    assert run.summary["accuracy"] > 0.6 and run.summary["bytes_total"] < as_float32 / 100


def test_a_cut_for_each_client_trains_the_same_model_for_less(tmp_path):
    settings = {"task": "images", "image_model": "lenet", "method": "splitfed_v1", "clients": 2}
    settings |= {"preset": "textbook", "local_steps": 3, "epochs": 2, "device": "cpu"}
    one, each = (fslkit.train(cut=cut, out=tmp_path / str(cut), **settings) for cut in (3, [1, 3]))
    torch.testing.assert_close(load_model(each.path)[0], load_model(one.path)[0])
    less, same = each.summary["flops_by_client"].values()
    assert less < 0.4 * same and same == one.summary["flops_by_client"]["client-1"]
    pictures = one.task.test[0][0][None]
    pd.testing.assert_frame_equal(*(fslkit.predict(run.path, pictures) for run in (one, each)))


def test_a_built_task_is_not_warned_of_what_its_data_decided(tmp_path, recwarn):
    task = image_task(resolve_settings(data="fashion"))
    fslkit.train(task=task, epochs=1, local_steps=1, out=tmp_path)
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]
