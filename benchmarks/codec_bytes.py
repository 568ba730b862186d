"""Bytes and test AP of the lean preset beside the defaults, and the part that is the narrow cut."""

from _common import (
    SEEDS,
    average_precisions,
    data_folder,
    knmi,
    mean_of,
    print_table,
    scored,
    train,
)

from fslkit.settings import PRESETS

NARROW = {name: PRESETS["lean"][name] for name in ("bottleneck", "head_size")}


def beijing(**changes):
    dates = {"validation_from": "2015-03-01", "test_from": "2016-03-01"}
    return {"data": str(data_folder("beijing")), **dates, "epochs": 80, **changes}


def compare(benchmark, seeds):
    presets = {"defaults": {}, "lean": {"preset": "lean"}}
    runs = {
        name: [scored(**benchmark(seed=seed, **settings)) for seed in seeds]
        for name, settings in presets.items()
    }
    assert len({run.summary["windows"] for group in runs.values() for run in group}) == 1
    plain = mean_of(runs["defaults"], "bytes_total")
    print_table(
        [
            {
                benchmark.__name__: name,
                **average_precisions(group),
                "bytes_total": f"{mean_of(group, 'bytes_total'):,.0f}",
                "saving": f"{plain / mean_of(group, 'bytes_total'):.1f}×",
            }
            for name, group in runs.items()
        ]
    )
    print("lean's bytes:", runs["lean"][0].summary["bytes_by_kind"], end="\n\n")


def narrow_cut_alone():
    """With float32, every pair of epochs sends the same bytes, whatever the windows hold."""
    short = knmi(epochs=2, seq_len=1)
    wide, narrow = (train(**short, **own).summary["bytes_by_kind"] for own in ({}, NARROW))
    savings = {"in all": sum(wide.values()) / sum(narrow.values())}
    savings["activations"] = wide["activations"] / narrow["activations"]
    print("The narrow cut alone saves", {k: f"{saving:.1f}×" for k, saving in savings.items()})


if __name__ == "__main__":
    compare(knmi, SEEDS)
    compare(beijing, SEEDS[:1])
    narrow_cut_alone()
