"""Serving and watching from a notebook."""

import os
import subprocess
import time

import pytest
from _federation import PATIENCE, TINY, free_port, in_background, join, stations, wait_until

import fslkit
from fslkit import lab


@pytest.fixture
def seen(monkeypatch):
    """The title of each figure that `watch` shows, or its line of text."""
    titles = []

    def output(figure, alt):
        return {"text/plain": figure.get_suptitle(), "figure": figure}, {}

    monkeypatch.setattr("fslkit.lab.watching.REDRAW_SECONDS", 0.3)
    monkeypatch.setattr("fslkit.lab.watching.figure_output", output)
    monkeypatch.setattr("fslkit.lab.watching.publish", lambda data, _, **__: titles.append(data))
    return titles


def until_seen(seen, start):
    wait_until(lambda: seen and seen[-1]["text/plain"].startswith(start))


def test_watch_waits_counts_and_follows_a_resume(seen, tamper, tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    watching = in_background(lab.watch, "runs/class")
    until_seen(seen, "Waiting for a server")

    settings = TINY | {"port": free_port(), "clients": 2, "out": tmp_path / "runs" / "class"}
    server = lab.serve(**settings)
    assert lab.serve(**settings) is server, "A cell that runs twice starts one server."
    address = server.line.split()[-1]
    first = join(address, stations(["$a^$"]))
    until_seen(seen, "running: 1 of 2 clients")

    def stop_once_training(client, answer):
        if client.training.steps == 1 and not server._outcome.done():
            server.stop()

    tamper("b", stop_once_training)
    second = join(address, stations(["b"]))
    assert server.wait(PATIENCE).status == "interrupted"
    until_seen(seen, "interrupted: 0 of 2 clients")

    assert lab.serve(**settings, resume=True).wait(PATIENCE).status == "finished"
    for future in (first, second, watching):
        future.result(PATIENCE)
    assert seen[-1]["text/plain"] == "finished: 2 of 2 clients, 3 epochs done"
    seen[-1]["figure"].draw_without_rendering()


def test_watch_gives_up_on_a_server_that_is_long_gone(seen, tmp_path):
    server = lab.serve(**TINY, port=0, clients=2, out=tmp_path / "run")
    wait_until((table := tmp_path / "run" / "clients.parquet").exists)
    server.stop()
    os.utime(table, (time.time() - 3600,) * 2)
    lab.watch(tmp_path / "run")
    assert [data["text/plain"] for data in seen] == ["interrupted: 0 of 2 clients, 0 epochs done"]


def test_watch_says_what_is_not_a_served_run(seen, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent is not a run folder"):
        lab.watch(tmp_path / "absent", wait=0)
    run = fslkit.train(**TINY, data=stations("a"), out=tmp_path / "simulated")
    with pytest.raises(FileNotFoundError, match="not the folder of a run of fslkit serve"):
        lab.watch(run.path)


def test_a_mistake_in_the_settings_is_raised_in_the_cell(tmp_path):
    with pytest.raises(ValueError, match="how many clients"):
        lab.serve(port=0, out=tmp_path / "run")


def test_with_no_out_resume_goes_on_with_the_latest_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (lab.serve(**TINY, port=0, clients=1).stop() for _ in range(2))
    assert first.path != second.path
    server = lab.serve(**TINY, port=0, clients=1, resume=True)
    join(server.line.split()[-1], stations("a")).result(PATIENCE)
    run = server.wait(PATIENCE)
    assert (run.path, run.status) == (second.path, "finished")


def test_a_script_is_told_which_server_is_in_the_way(tmp_path):
    settings = TINY | {"port": free_port(), "clients": 2, "out": tmp_path / "run"}
    server = lab.serve(**settings)
    try:
        with pytest.raises(RuntimeError, match="still running, with clients=2 in place of 3"):
            lab.serve(**settings | {"clients": 3})
    finally:
        server.stop()


@pytest.mark.skipif(os.name != "posix", reason="a login shell")
def test_the_line_works_in_a_shell_without_the_environment(tmp_path):
    server = lab.serve(**TINY, port=0, clients=1, out=tmp_path / "run")
    try:
        shell = ["/bin/sh", "-c", f"{server.line} --shard 1/3"]
        subprocess.run(shell, env=os.environ | {"PATH": "/bin"}, timeout=120, check=True)
        assert server.wait(PATIENCE).status == "finished"
    finally:
        server.stop()
