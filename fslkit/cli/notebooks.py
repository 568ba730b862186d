"""The commands that run notebooks or hand them out: `notebook`, `sweep` and `lessons`."""

import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fslkit.cli import Flag, _app


def _as_typed(kind: Any, tokens: Any) -> list[tuple[str, str]]:
    """cyclopts would take apart a value that looks like JSON."""
    words = [token.value for token in tokens]
    return list(zip(words[::2], words[1::2], strict=True))


def notebook(
    name: str,
    *,
    parameter: Annotated[
        list[tuple[str, str]] | None,
        Parameter(
            alias="-p", negative=(), allow_leading_hyphen=True, json_list=False, converter=_as_typed
        ),
    ] = None,
    out: Path | None = None,
    timeout: int = 3600,
) -> None:
    """Run a lesson, or any notebook, through papermill.

    Example: `fslkit notebook compression -p quick true`

    Parameters
    ----------
    name
        A notebook file, or a lesson's number or name, such as 2 or compression.
    parameter
        KEY VALUE, for a name in the notebook's parameters cell. Repeat it for more.
    out
        Where to save the notebook with its outputs. Default: a new file in runs/.
    timeout
        Seconds that one cell may take; 0 for no limit.
    """
    from fslkit._store.outputs import check_output
    from fslkit.lab.notebooks import (
        defaults,
        find_notebook,
        parse_value,
        read_notebook,
        run_notebook,
    )

    path = find_notebook(name)
    source = read_notebook(path)
    known = defaults(source)
    pairs = [(key.replace("-", "_"), text) for key, text in parameter or []]
    values = {key: parse_value(key, text, known.get(key)) for key, text in pairs}
    out = out or Path("runs", f"{path.stem}-{time.strftime('%Y%m%d-%H%M%S')}.ipynb")
    check_output(out, [path])
    if out.exists():
        raise FileExistsError(f"{out} exists. Remove it, or give another --out.")
    run_notebook(source, values, out, timeout=timeout or None, progress=sys.stderr.isatty())
    print(f"Saved {out}")


def sweep(
    file: str,
    /,
    *,
    out: Path | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    timeout: int | None = None,
    dry_run: Flag = False,
) -> None:
    """Run a grid of settings and seeds, and gather one table. Run it again to resume.

    Example: `fslkit sweep published --workers 2`

    Parameters
    ----------
    file
        A sweep file, or the name of a shipped one: methods, niid_bench, published or splitlora.
    out
        The sweep's folder. Default: runs/ and the file's name.
    workers
        Runs at a time. Default: one for each core. 0 trains in this process, with no reports.
    ray_address
        Run on this Ray cluster, given as HOST:PORT or auto.
    timeout
        Seconds after which a run counts as failed.
    dry_run
        Check the file and list its runs.
    """
    from fslkit._support.messages import unknown
    from fslkit.lab import run_sweep
    from fslkit.lab.grid import plan
    from fslkit.lab.notebooks import SHIPPED

    shipped = {path.stem: path for path in SHIPPED.glob("sweeps/*.toml")}
    path = Path(file) if Path(file).is_file() else shipped.get(file)
    if path is None:
        raise FileNotFoundError(f"{file} is not a file. {unknown('sweep', file, shipped)}")
    if dry_run:
        for trial in plan(path):
            print(", ".join(f"{name}={value}" for name, value in trial.labels.items()))
        return
    out = out or Path("runs", path.stem)
    results = run_sweep(path, out, workers=workers, ray_address=ray_address, timeout=timeout)
    failed = results[results["status"] != "finished"]
    labels = list(results.columns[: results.columns.get_loc("seed")])
    score = "average_precision" if "average_precision" in results else "test_score"
    shown = list(
        results.filter(["validation_score", score, "bytes_total"]).dropna(axis=1, how="all")
    )
    if shown:
        finished = results.drop(failed.index).astype(dict.fromkeys(labels, str))
        groups = finished.groupby(labels or (lambda row: "all"), sort=False, dropna=False)
        means = groups[shown].mean().assign(seeds=groups.size())
        formats = {"bytes_total": "{:,.0f}".format}
        print(means.to_string(formatters=formats, float_format="{:.3f}".format, sparsify=False))
    print(
        f"{len(results) - len(failed)} of {len(results)} runs are finished: {out / 'results.csv'}"
    )
    if len(failed):
        raise RuntimeError(f"{len(failed)} failed. The first says: {failed['error'].iloc[0]}")


def lessons(
    folder: Path | None = None,
    /,
    *,
    solutions: Flag = False,
    html: Flag = False,
    overwrite: Flag = False,
    fetch_models: Flag = False,
) -> None:
    """Write the course into a folder, or fetch its models for use without a network.

    Example: `fslkit lessons course`, and then `jupyter lab course`

    Parameters
    ----------
    folder
        Where to write the lessons.
    solutions
        Keep the solutions and the outputs.
    html
        In place of notebooks, write the lessons, docs and API reference as one offline site.
    overwrite
        Replace files that differ from the shipped ones.
    fetch_models
        Download Whisper, MiniLM and the GPT-2 tokenizer into the Hugging Face cache.
    """
    from fslkit.lab import course

    if folder is None and not fetch_models:
        raise ValueError("Name a folder for the lessons, as in: fslkit lessons course")
    if folder is not None:
        _hand_out(folder, solutions=solutions, html=html, overwrite=overwrite)
    if fetch_models:
        cache = course.fetch_models()
        print(f"The models are in {cache}")
        print(
            "The lessons now need no network. Other accounts can set HF_HUB_CACHE to that folder."
        )


def _hand_out(folder: Path, *, solutions: bool, html: bool, overwrite: bool) -> None:
    from fslkit.lab import course, site

    if folder.resolve() == course.SHIPPED:
        raise ValueError(f"{folder} holds the originals. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)  # a bad name is refused before the slow part
    if html:
        print("Building the site. This takes about half a minute.")
        files = site.site_files(solutions=solutions, commands=_commands_page())
    else:
        files = course.course_files(solutions=solutions)
    kept = course.write_course(folder, files, overwrite=overwrite)
    first = folder / ("index.html" if html else "00-start-here.ipynb")
    print(f"Wrote {len(files) - len(kept)} files. Start with {first}")
    if kept:
        print(f"Kept what differs: {', '.join(kept)}. To replace that, add --overwrite.")
    if earlier := course.renumbered(folder):
        moves = "; ".join(f"{old} is now {new}" for old, new in earlier.items())
        warnings.warn(
            f"Some lessons have new numbers: {moves}. Your earlier copies in {folder} are "
            "untouched. Move them to another folder when you are done with them.",
            stacklevel=2,
        )
    if not solutions and (left := course.holding_solutions(folder)):
        remedy = "Add --overwrite" if set(left) <= set(kept) else "Delete them"
        warnings.warn(
            f"These files in {folder} still hold solutions: {', '.join(left)}. "
            f"{remedy}, or name a new folder, before you hand this out.",
            stacklevel=2,
        )


def _commands_page() -> str:
    """What each command's --help says, in Markdown."""
    sections = _app([]).generate_docs().partition("\n## fslkit ")[1:]  # without its two contents
    intro = "Each section is what `fslkit COMMAND --help` prints."
    return f"# The fslkit command\n\n{intro}\n{''.join(sections)}"
