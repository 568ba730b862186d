"""Data of another task, given with no `task`, is met with the task that would suit it."""

import numpy as np
import pandas as pd
import pytest

import fslkit

WEATHER = "time,rain\n" + "03/04/2021 01:00,0\n03/04/2021 02:00,0\n"


@pytest.mark.parametrize(
    ("files", "data", "advice"),
    [
        ({"d/cat/1.JPG": "", "d/dog/1.png": "", "d/labels.csv": "a,b"}, "d", 'task="images"'),
        ({"d/train-images-idx3-ubyte": "\0"}, "d", 'task="images"'),
        ({"pictures.npz": "\0"}, "pictures.npz", 'task="images"'),
        ({"d/cat/IMG_1.HEIC": "", "d/dog/1.jfif": ""}, "d", 'task="images"'),
        ({"d/talk.wav": ""}, "d", 'task="speech"'),
        ({"d/memo.m4a": "", "d/talk.aiff": ""}, "d", 'task="speech"'),
        ({"asked.csv": "text,label\nWhere is it?,a\n"}, "asked.csv", 'task="text".*task="table"'),
        ({"d/pos/1.txt": "Fine."}, "d", 'task="text"'),
        ({"d/roof.csv": WEATHER, "d/roof.png": ""}, "d", "^(?!.*task)d.roof.csv.*date_order"),
    ],
)
def test_the_error_names_the_task(files, data, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=advice):
        fslkit.train(data=data)


def test_so_does_that_for_another_tasks_sample():
    with pytest.raises(ValueError, match="heart needs --task table, but the run's task is rain"):
        fslkit.train(task="rain", data="heart")


def test_a_running_total_is_named_and_never_scores(tmp_path):
    rain = np.random.default_rng(0).choice([0, 0, 0, 2.0], 1500).cumsum()
    hours = pd.DataFrame(
        {"time": pd.date_range("2024-01-01", periods=1500, freq="h"), "rain": rain}
    )
    settings = {"data": hours, "features": ["rain"], "epochs": 1, "out": tmp_path / "run"}
    with pytest.raises(ValueError, match="looks like a running total"):
        fslkit.train(**settings)
    summary = fslkit.train(**settings, units={"rain": "0.1 mm"}).summary
    assert summary["average_precision"] is None and summary["baselines"] == {}
    assert "always rains" in summary["undefined"]["average_precision"]
