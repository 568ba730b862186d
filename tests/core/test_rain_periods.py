"""No station trains on an hour on which another is tested, and every station is tested."""

import re

import numpy as np
import pandas as pd
import pytest
from _federation import station
from hypothesis import given, settings, strategies as st

import fslkit
from fslkit.settings import resolve_settings
from fslkit.weather import rain_task

SPANS = {
    "a late start": [(0, 2000), (1700, 300)],
    "an early end": [(0, 2000), (0, 600)],
    "different years": [(0, 600), (9000, 600)],
    "a chain": [(0, 900), (600, 900), (1200, 900)],
}


def stations(spans):
    def shifted(seed, start, hours):
        return station(seed, hours).assign(time=lambda f: f["time"] + pd.Timedelta(hours=start))

    return {"abc"[n]: shifted(n, *span) for n, span in enumerate(spans)}


def task_of(data, **changes):
    return rain_task(resolve_settings(data=data, **changes))


def hours(windows, first):
    """From `first` hours after each window's end to the end of its target."""
    ends = windows.frame["time"].dt.as_unit("s").astype("int64").to_numpy()[windows.ends] // 3600
    return set((ends[:, None] + np.arange(first, 4)).ravel())


def assert_sound(task):
    parts = task.clients.values()
    assert all(len(data.train) and len(data.test) for data in parts)
    tested = set().union(*(hours(data.test, 1) for data in parts))
    assert not any(tested & (hours(data.train, -23) | hours(data.validation, 1)) for data in parts)


@pytest.mark.parametrize("name", SPANS)
def test_unequal_stations_are_all_tested_on_unseen_hours(name):
    task = task_of(data := stations(SPANS[name]))
    assert_sound(task)
    again = task_of(data, resume=True, **task.decided)
    assert all(
        np.array_equal(again.clients[name].train.ends, own.train.ends)
        for name, own in task.clients.items()
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(100, 900)), min_size=2, max_size=3))
def test_any_stations_are_split_soundly_or_refused(spans):
    try:
        assert_sound(task_of(stations(spans)))
    except ValueError as error:
        assert re.search("validation_from.* and .*test_from", str(error))


def test_a_normaliser_sees_no_hour_that_another_station_holds_out():
    data = stations(SPANS["an early end"])
    before = task_of(data).normalisers["a"].mean
    data["a"].loc[450:599, "temperature"] = 40
    assert task_of(data).normalisers["a"].mean.equal(before)


@pytest.mark.parametrize("name", ["a late start", "an early end"])
def test_dates_that_leave_a_station_out_are_refused_with_some_that_do_not(name):
    data = stations(SPANS[name])
    with pytest.raises(ValueError, match="Station 'b' has no window") as refusal:
        task_of(data, validation_from="2020-02-20", test_from="2020-03-01")
    assert_sound(task_of(data, **dict(re.findall(r'(\w+)="(\S+T\d\d:\d\d)"', str(refusal.value)))))


def test_stations_of_different_years_are_both_scored(train):
    run = train(data=stations(SPANS["different years"]))
    assert set(run.predictions["station"]) == {"a", "b"}
    assert fslkit.load_run(run.path).settings.test_from == "own"


def test_a_run_of_an_earlier_release_resumes_with_its_split():
    """The counts are those of 5b09fb0."""
    with pytest.warns(UserWarning, match="split that it began with"):
        task = task_of(stations(SPANS["a late start"]), resume=True)
    counts = [[len(d.train), len(d.validation), len(d.test)] for d in task.clients.values()]
    assert counts == [[1583, 215, 170], [184, 42, 42]]


@pytest.mark.parametrize(
    ("spans", "changes", "is_safe"),
    [
        ([(0, 600), (0, 600)], {}, True),
        ([(0, 600), (0, 900)], {}, False),
        ([(0, 900), (700, 600)], {}, False),
        ([(1, 8784), (8785, 600)], {}, True),
        ([(0, 600), (0, 900)], {"test_from": "2020-01-22"}, True),
    ],
)
def test_a_server_refuses_a_station_that_could_train_on_anothers_test(spans, changes, is_safe):
    first, second = (task_of({n: frame}, **changes) for n, frame in stations(spans).items())
    server = rain_task(resolve_settings().model_copy(update={"data": None}))
    if is_safe:
        server.check_joining(second.data_info, first.data_info)
    else:
        with pytest.raises(ValueError, match="validation_from and a test_from"):
            server.check_joining(second.data_info, first.data_info)


def test_files_named_for_their_use_are_not_taken_for_stations(train, station):
    with pytest.raises(ValueError, match="has train and test, but rain is held out by date"):
        train(data={"train": station(), "test": station(seed=1)})
    assert train(data={"val_thorens": station(), "lyon": station(seed=1)}).summary["clients"] == 2
