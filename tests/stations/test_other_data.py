"""Data of another task, given with no `task`, is met with the task that would suit it."""

import pytest

import fslkit

WEATHER = "time,rain\n" + "03/04/2021 01:00,0\n03/04/2021 02:00,0\n"


@pytest.mark.parametrize(
    ("files", "data", "advice"),
    [
        ({"d/cat/1.JPG": "", "d/dog/1.png": "", "d/labels.csv": "a,b"}, "d", 'task="images"'),
        ({"d/train-images-idx3-ubyte": "\0"}, "d", 'task="images"'),
        ({"pictures.npz": "\0"}, "pictures.npz", 'task="images"'),
        ({"d/talk.wav": ""}, "d", 'task="speech"'),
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
