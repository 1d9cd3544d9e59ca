"""One offline page about a study, with each figure and table also as files."""

import base64
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from stro.errors import InputError
from stro.runs.reporting import SCORE_WINDOW, Notify, silent
from stro.studies.folder import LOG, Entry, StudyFolder
from stro.studies.outputs import Outputs
from stro.studies.report.aggregates import pool
from stro.studies.report.baselines import baseline_notes, fairness_notes
from stro.studies.report.drawing import save_figure
from stro.studies.report.figures import FIGURES
from stro.studies.report.summary import Summary, read_summary, summarise, write_summary
from stro.studies.report.tables import TABLES, make_tables, shown, versions_table

FEW_SEEDS = 5


def _run_notes(summary: Summary) -> Iterator[str]:
    for cell in summary.cells:
        for run in cell.runs:
            name = f"{cell.variant} on {cell.env}, seed {run.seed},"
            log = (Entry(env=cell.env, variant=cell.variant, seed=run.seed).path / LOG).as_posix()
            if run.error or run.status == "failed":
                fault = "was trained, but its evaluation failed" if run.status == "done" else "failed"
                yield f"{name} {fault}: {run.error or 'no cause was recorded'} (see {log})"
            elif run.status == "done" and run.score is None:
                yield f"{name} ended no episode, so it has no score."
            if run.fresh_episodes_at:
                yield f"{name} resumed with fresh episodes, so it differs from an unbroken run."
            if run.evaluation_capped:
                yield f"{name} had {run.evaluation_capped} evaluation episodes ended by the step cap."


def untrained_notes(summary: Summary) -> Iterator[str]:
    for cell in summary.cells:
        if count := sum(bool(run.untrained) for run in cell.runs):
            yield (
                f"{cell.variant} on {cell.env} is untrained in {count} of {len(cell.runs)} runs: they ended before any "
                "update was made and kept, so their scores are those of the initial policy. Give them more steps."
            )


def caveats(summary: Summary) -> list[str]:
    """What a reader must know before trusting the figures."""
    runs, notes = (
        [run for cell in summary.cells for run in cell.runs],
        [*untrained_notes(summary), *fairness_notes(summary)],
    )
    if missing := Counter(run.status for run in runs if run.status != "done"):
        counts = ", ".join(f"{count} {status}" for status, count in missing.items())
        notes.append(
            f"This study is partial: of {len(runs)} runs, {counts}. Only finished runs count in any statistic."
        )
    seeds = [len(cell.scored) for cell in summary.cells if cell.scored]
    if 1 in seeds:
        notes.append("A result from a single seed has no interval, and a difference between two may be chance.")
    if any(1 < count < FEW_SEEDS for count in seeds):
        notes.append(f"Some results rest on fewer than {FEW_SEEDS} seeds, where bootstrap intervals are too narrow.")
    if short := sum(0 < run.episodes < SCORE_WINDOW for run in runs if run.status == "done"):
        notes.append(
            f"{short} runs ended fewer than {SCORE_WINDOW} episodes, so their scores include their first ones."
        )
    envs, strata = pool(summary)
    if envs and (left_out := [name for name in summary.variants if name not in strata]):
        notes.append(f"The IQM and profiles leave out variants that lack some environment: {', '.join(left_out)}.")
    if envs and (left_out := [env for env in summary.envs if env not in envs]):
        notes.append(f"The IQM and profiles leave out environments that variants lack: {', '.join(left_out)}.")
    if mixed := [
        str(key) for key, count in Counter(row[0] for row in versions_table(summary).rows).items() if count > 1
    ]:
        notes.append(f"The runs differ in: {', '.join(mixed)}. See the table of versions.")
    return [*notes, *_run_notes(summary)]


def write_report(summary: Summary, out: str | os.PathLike[str], notify: Notify = silent) -> None:
    """Write report.html in `out`, and under report/ each figure as PNG and PDF and each table as CSV and Markdown."""
    folder, tables, images = StudyFolder(out), make_tables(summary), {}
    outputs = Outputs(folder.path, notify)
    for name in TABLES:
        csv, markdown = (folder.report_files / f"{name}.{suffix}" for suffix in ("csv", "md"))
        if name in tables:
            outputs.write_text(csv, tables[name].to_csv())
            outputs.write_text(markdown, tables[name].to_markdown())
        else:  # an earlier report may have had it
            outputs.remove(csv, markdown)
    for name, draw in FIGURES.items():
        png, pdf = (folder.report_files / f"{name}.{suffix}" for suffix in ("png", "pdf"))
        if figure := draw(summary):
            with outputs.writing(png, pdf):
                save_figure(figure, png, pdf)
            images[name] = {"data": base64.b64encode(png.read_bytes()).decode(), "inches": figure.get_figwidth()}
        else:
            outputs.remove(png, pdf)
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["shown"] = shown
    runs = [run for cell in summary.cells for run in cell.runs]
    page = templates.get_template("report.html.j2").render(
        summary=summary,
        runs=runs,
        caveats=caveats(summary),
        baseline_notes=list(baseline_notes(summary)),
        tables=tables,
        images=images,
    )
    outputs.write_text(folder.report, page)


def _finished(summary: Summary) -> set[Path]:
    runs = ((cell, run) for cell in summary.cells for run in cell.runs if run.status == "done")
    return {Entry(env=cell.env, variant=cell.variant, seed=run.seed).path for cell, run in runs}


def report_study(study: str | os.PathLike[str], notify: Notify = silent) -> Summary:
    """Write summary.json and the report of a study's folder, from its runs as they stand."""
    summary, file, outputs = summarise(study), StudyFolder(study).summary_file, Outputs(Path(study), notify)
    with suppress(InputError):  # there may be none yet
        if _finished(read_summary(file)) - _finished(summary):
            outputs.keep(file, "has results whose runs are gone")
    with outputs.writing(file):
        write_summary(summary, file)
    write_report(summary, study, notify)
    return summary
