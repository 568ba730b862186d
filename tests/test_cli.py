import json
import pkgutil
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import fslkit.cli
from fslkit._support.messages import require
from fslkit.cli import COMMANDS, main

STORED_RUN = Path(__file__).parent / "fixtures" / "runs" / "finished-1"


def test_every_command_file_is_registered():
    modules = {module.name for module in pkgutil.iter_modules(fslkit.cli.__path__)}
    assert {name for name in modules if not name.startswith("_")} - {"flags", "report"} == {
        module for module, _ in COMMANDS.values()
    }


def test_the_advice_after_ctrl_c_goes_on_with_the_run(capsys, monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    words = ["train", "--epochs", "1", "--local-steps", "1", "--hidden-size", "8"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("fslkit.api.finish_run", interrupt)
        main(words)
    (folder,) = Path("runs").iterdir()
    assert fslkit.load_run(folder).status == "interrupted"
    main([*words, *shlex.split(re.search(r"Stopped.*\((--.*)\)", capsys.readouterr().err)[1])])
    assert [fslkit.load_run(path).status for path in Path("runs").iterdir()] == ["finished"]


def test_help_imports_nothing_heavy():
    """This is what keeps `fslkit --help` under half a second."""
    command = [sys.executable, "-X", "importtime", "-m", "fslkit", "--help"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "cyclopts" in imported and all(name in done.stdout for name in COMMANDS)
    assert not imported & {"torch", "numpy", "pandas", "matplotlib", "grpc", "pydantic"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example(name, capsys):
    main([name, "--help"])
    assert capsys.readouterr().out.count(f"fslkit {name}") >= 2  # the usage line and an example


@pytest.mark.parametrize("error", [ValueError, FileNotFoundError, ImportError, RuntimeError])
def test_an_error_is_a_sentence(error, monkeypatch, capsys):
    def lessons():
        raise error("Do this instead.")

    monkeypatch.setattr("fslkit.cli.notebooks.lessons", lessons)
    with pytest.raises(SystemExit) as stop:
        main(["lessons"])
    assert (stop.value.code, capsys.readouterr().err) == (1, "fslkit: Do this instead.\n")
    monkeypatch.setenv("FSLKIT_DEBUG", "1")
    with pytest.raises(error):
        main(["lessons"])


def test_a_slip_in_a_plugin_names_its_line(tmp_path, capsys):
    plugin = tmp_path / "mine.py"
    plugin.write_text("import fslkit\nfslkit.register_task('slip', lambda: {}['clients'])\n")
    with pytest.raises(SystemExit):
        main(["train", "--task", "slip", "--plugins", str(plugin)])
    assert capsys.readouterr().err.startswith(f"fslkit: KeyError in {plugin}, line 2: 'clients'.")


def test_a_missing_file_is_named_with_no_error_number(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--config", str(tmp_path / "none.toml")])
    said = capsys.readouterr().err
    assert said.startswith(f"fslkit: Cannot use {tmp_path / 'none.toml'}") and "Errno" not in said


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("lessons file", "file is a file, and a folder is needed"),
        ("sweep methods --out file", "file is a file, and a folder is needed"),
        ("quantise RUN --out folder", "folder is a folder."),
        ("predict RUN nyc --out folder", "folder is a folder. Give a file's name."),
        ("predict RUN nyc --out f.XLSX", "Name f.XLSX with .csv"),
        ("train --plugins folder", "Plugin folder is not a file."),
        ("train --config file", "Run it with: fslkit sweep file"),
        ("train --validation-from 2031-01-01", "The data runs from 2013-01-01 to 2013-12-30."),
        ("serve --clients 2 --data nyc", "A server reads no data."),
    ],
)
def test_a_thing_of_the_wrong_kind_is_named(command, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_text("[grid]\nrho = [1, 2]\n")
    with pytest.raises(SystemExit):
        main([str(STORED_RUN) if word == "RUN" else word for word in command.split()])
    assert said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder"]


def test_each_shipped_sweep_is_told_from_a_settings_file(capsys):
    sweeps = sorted((Path(__file__).parents[1] / "notebooks" / "sweeps").glob("*.toml"))
    assert sweeps
    for sweep in sweeps:
        with pytest.raises(SystemExit):
            main(["train", "--config", str(sweep)])
        assert f"Run it with: fslkit sweep {sweep}" in capsys.readouterr().err


def test_a_warning_is_a_sentence(monkeypatch, capsys):
    def lessons():
        warnings.warn("Mind this.", stacklevel=1)

    monkeypatch.setattr("fslkit.cli.notebooks.lessons", lessons)
    main(["lessons"])
    assert capsys.readouterr().err == "Warning: Mind this.\n"


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a/fslkit", "dir_info": {}}, ".[ray]"),
        ({"url": "file:///a/k.whl", "archive_info": {}}, "fslkit[ray] @ file:///a/k.whl"),
        (
            {"url": "file:///a/kit", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "fslkit[ray] @ git+file://localhost/a/kit@c0",
        ),
    ],
)
def test_the_install_command_names_where_fslkit_came_from(origin, source, tmp_path, monkeypatch):
    (tmp_path / "fslkit-1.dist-info").mkdir()
    (tmp_path / "fslkit-1.dist-info" / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=re.escape(f'pip install "{source}"')):
        require("no_such_module", "ray")


def test_a_misspelt_command_suggests_the_nearest(capsys):
    with pytest.raises(SystemExit):
        main(["swep"])
    assert 'Did you mean "sweep"' in capsys.readouterr().err


def test_a_missing_extra_names_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nbformat", None)
    with pytest.raises(SystemExit):
        main(["notebook", "experiment"])
    assert re.search(r"pip install .*\[lab\]", capsys.readouterr().err)


def test_the_fields_name_for_a_setting_leads_to_ours(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--learning-rate=0.1"])
    assert "Unknown option --learning-rate. Did you mean --lr?" in capsys.readouterr().err
