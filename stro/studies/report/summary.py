"""The compact form of a study: all that its report needs, in a few kB a run, with no paths or commands."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel

from stro.errors import InputError
from stro.files import write_text
from stro.runs.folder import RunFolder
from stro.runs.logs import Episodes, is_untrained, read_episodes
from stro.runs.reporting import SCORE_WINDOW
from stro.runs.sheet import Sheet
from stro.studies.columns import INFO, SUCCESS, column_names, episodes_by, episodes_sheet
from stro.studies.folder import Entry, LeftOut, StudyFolder, read_evaluation, read_json
from stro.studies.logs import SettingsReader, differences
from stro.studies.report.curves import POINTS, Curve, even_steps, learning_curve

TRUST_BINS = 40
FIRST_EPISODES = 10
TESTED = ("accepted", "rejected", "forced")
NOT_TESTED = ("initial", "skipped", "untested")
Rounded = Annotated[float, AfterValidator(lambda value: float(f"{value:.6g}"))]
Rough = Annotated[float, AfterValidator(lambda value: float(f"{value:.3g}"))]


class TrustRegion(BaseModel):
    """STRO's tested trials, in 40 equal spans of the run's steps: medians (None if empty), and counts of verdicts."""

    radius: list[Rough | None]
    ratio: list[Rough | None]
    accepted: list[int]
    rejected: list[int]
    forced: list[int]


class RunSummary(BaseModel):
    seed: int
    status: Literal["done", "unfinished", "failed", "not started"] = "not started"
    error: str | None = None
    steps: int = 0
    seconds: float = 0.0
    cores: int = 0
    device: str = ""
    versions: dict[str, str] = {}
    fresh_episodes_at: list[int] = []
    untrained: Literal[True] | None = None  # done, with no update made and kept
    episodes: int = 0
    first_return: Rounded | None = None  # mean of the first 10 episodes
    score: Rounded | None = None  # mean of the last 100 episodes, of a run that is done
    evaluation: Rounded | None = None  # mean return of the final policy, without noise
    evaluation_capped: int = 0
    # At the last of 200 even steps up to `steps`: those before the first episode's end are left out.
    curve_returns: list[Rounded] = []
    curve_seconds: list[Rounded] = []
    curve_success: list[Rough] | None = None  # as `curve_returns`, of `is_success`
    info: dict[str, Rounded] | None = None  # each number of `info`: its mean in the last 100 episodes that have it
    trust_region: TrustRegion | None = None

    @property
    def curve(self) -> Curve:
        steps = even_steps(self.steps)[POINTS - len(self.curve_returns) :]
        return Curve(steps, np.array(self.curve_seconds), np.array(self.curve_returns))

    @property
    def success_curve(self) -> Curve:
        shares, (steps, seconds, _) = self.curve_success or [], self.curve
        return Curve(steps[len(steps) - len(shares) :], seconds[len(steps) - len(shares) :], np.array(shares))


class Cell(BaseModel):
    """One variant on one environment. `settings` is empty until a run has begun."""

    env: str
    variant: str
    settings: dict[str, Any] = {}
    runs: list[RunSummary] = []

    @property
    def algo(self) -> str:
        return self.settings.get("algo", "stro")

    @property
    def scored(self) -> list[RunSummary]:
        return [run for run in self.runs if run.score is not None]

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.scored], float)


class Summary(BaseModel):
    format: Literal[1] = 1
    named_baselines: list[str] = []
    left_out: list[LeftOut] = []
    cells: list[Cell]

    @property
    def envs(self) -> list[str]:
        return list(dict.fromkeys(cell.env for cell in self.cells))

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(cell.variant for cell in self.cells))

    @property
    def baselines(self) -> list[str]:
        """Those that the study names; else the libraries' own, where STRO is there too; else the first variant."""
        variants = self.variants
        others = {cell.variant for cell in self.cells if cell.algo != "stro"}
        implied = [name for name in variants if name in others] if len(others) < len(variants) else []
        return [name for name in self.named_baselines if name in variants] or implied or variants[:1]

    def of_env(self, env: str) -> list[Cell]:
        return [cell for cell in self.cells if cell.env == env]

    def select(self, envs: list[str] | None = None, variants: list[str] | None = None) -> "Summary":
        """A part of the study, for tables and figures of its own."""
        cells = [c for c in self.cells if c.env in (envs or [c.env]) and c.variant in (variants or [c.variant])]
        if not cells:
            raise InputError(f"The study has no runs of {variants or 'any variant'} on {envs or 'any environment'}.")
        left_out = [x for x in self.left_out if x.env in (envs or [x.env]) and x.variant in (variants or [x.variant])]
        return Summary(named_baselines=self.named_baselines, left_out=left_out, cells=cells)


def _trust_region(folder: RunFolder, steps: int) -> TrustRegion | None:
    kinds = {"radius": float, "ratio": float, "verdict": object}
    rows = Sheet(folder.updates, ["step", *kinds]).read_in_order(kinds)
    if unknown := set(rows["verdict"]) - {*TESTED, *NOT_TESTED}:
        raise InputError(f"{folder.updates} has the unknown verdict {min(unknown)!r}. Put back what the run wrote.")
    rows = rows[np.isin(rows["verdict"], TESTED) & (rows["step"] <= steps)]
    if not rows.size:
        return None
    spans = np.split(rows, np.searchsorted(rows["step"], np.linspace(0, steps, TRUST_BINS + 1)[1:-1], side="right"))
    columns: dict[str, Any] = {name: [int((span["verdict"] == name).sum()) for span in spans] for name in TESTED}
    for name in ("radius", "ratio"):
        finite = (span[name][np.isfinite(span[name])] for span in spans)
        columns[name] = [np.median(values) if values.size else None for values in finite]
    return TrustRegion(**columns)


def _without_paths(error: str | None) -> str | None:
    last_line = (error or "").strip().rpartition("\n")[2]
    return re.sub(r"(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+", "", last_line)[:300] or None


def _from_info(folder: RunFolder, steps: float) -> dict[str, Any]:
    sheet = episodes_sheet(folder)
    columns = episodes_by(sheet, [name for name in column_names(sheet) if name.startswith(INFO)])
    # A run that is under way may have written more rows by now.
    columns = {name: Episodes(*(part[each.steps <= steps] for part in each)) for name, each in columns.items()}
    columns = {name: each for name, each in columns.items() if each.steps.size}
    means = {name.removeprefix(INFO): each.returns[-SCORE_WINDOW:].mean() for name, each in columns.items()}
    success = learning_curve(columns[SUCCESS], steps).returns.tolist() if SUCCESS in columns else None
    return {"info": means or None, "curve_success": success}


def _summarise_run(folder: RunFolder, entry: Entry, algo: str) -> RunSummary:
    info, episodes = folder.read_info(), read_episodes(folder)
    curve, done = learning_curve(episodes, info.steps, info.seconds), info.status == "done"
    steps = round(curve.steps[-1]) if curve.steps.size else info.steps
    evaluation = read_evaluation(folder, info.steps) if done else None
    error = entry.error or (info.error if info.status == "failed" else None)
    untrained = done and (is_untrained(folder, algo) if info.untrained is None else info.untrained)
    return RunSummary(
        seed=entry.seed,
        status="done" if done else "failed" if error or info.status == "failed" else "unfinished",
        error=None if evaluation else _without_paths(error),
        steps=steps,
        **info.model_dump(include={"seconds", "cores", "device", "versions", "fresh_episodes_at"}),
        untrained=True if untrained else None,
        episodes=len(episodes.returns),
        first_return=episodes.returns[:FIRST_EPISODES].mean() if curve.steps.size else None,
        score=curve.returns[-1] if done and curve.steps.size else None,
        evaluation=float(np.mean(evaluation.returns)) if evaluation else None,
        evaluation_capped=evaluation.capped if evaluation else 0,
        curve_returns=curve.returns.tolist(),
        curve_seconds=curve.seconds.tolist(),
        **_from_info(folder, steps),
        trust_region=_trust_region(folder, steps) if algo == "stro" else None,
    )


def summarise(study: str | os.PathLike[str]) -> Summary:
    """Read a study's folder, which may be partial or still running. A run that cannot be read counts as failed."""
    folder, read_settings = StudyFolder(study), SettingsReader()
    manifest, cells = folder.read_manifest(), dict[tuple[str, str], Cell]()
    for entry in manifest.runs:
        cell = cells.setdefault((entry.env, entry.variant), Cell(env=entry.env, variant=entry.variant))
        run, error = folder.run(entry), entry.error
        if run.is_run:
            try:
                settings = read_settings(run)
                cell.settings = cell.settings or settings
                if changed := differences(settings, cell.settings):
                    raise InputError(f"Its settings differ from those of the seeds before it: {changed}.")
                cell.runs.append(_summarise_run(run, entry, settings["algo"]))
                continue
            except InputError as damage:
                error = str(damage)
        status: Any = "failed" if error else "not started"
        cell.runs.append(RunSummary(seed=entry.seed, status=status, error=_without_paths(error)))
    for cell in cells.values():
        cell.runs.sort(key=lambda run: run.seed)
    return Summary(named_baselines=manifest.baselines, left_out=manifest.left_out, cells=list(cells.values()))


def write_summary(summary: Summary, file: str | os.PathLike[str]) -> None:
    """JSON with a line for each run, so that a diff shows which runs changed."""
    text = summary.model_dump_json(exclude_none=True)
    write_text(Path(file), re.sub(r'(?<=[\[,])(?=\{"(?:seed|env)":)', "\n", text) + "\n")


def read_summary(file: str | os.PathLike[str]) -> Summary:
    return read_json(Summary, Path(file))
