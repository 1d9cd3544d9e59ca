"""Search STRO's settings with Optuna. A trial runs its seeds one after another, and is pruned between them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import optuna
from optuna.trial import TrialState
from pydantic import BaseModel

from stro.errors import InputError
from stro.files import write_text
from stro.runs.config import RunConfig, merged, resolve_config
from stro.runs.folder import RunFolder
from stro.runs.logs import read_episodes
from stro.runs.reporting import SCORE_WINDOW, Notify, silent
from stro.settings.limits import check_memory
from stro.settings.schemas import validated
from stro.simulation.survey import survey
from stro.studies.folder import read_json
from stro.studies.launch.job import Job
from stro.studies.launch.launcher import Launcher, launching
from stro.studies.logs import differences
from stro.studies.outputs import Outputs
from stro.studies.report.tables import Table
from stro.studies.study import MAX_RUNS, Layer, StudySource, as_mapping, with_seed
from stro.studies.tuning.space import chosen_settings, default_space, distributions, trial_config

# Comparisons report on seeds from 0, so settings must not be chosen on those.
FIRST_SEED = 100
UNPRUNED_TRIALS = 3
RANDOM_TRIALS = 8


class Trial(BaseModel):
    """`params` is what Optuna drew, and `settings` what that means. Trial 0 has neither: it is the starting point."""

    number: int
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    params: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    scores: list[float] = []
    untrained: bool = False  # on some seed, no update was made and kept
    error: str | None = None

    @property
    def score(self) -> float:
        return fmean(self.scores)


class Record(BaseModel):
    """tuning.json, from which Optuna's study is rebuilt."""

    format: Literal[1] = 1
    base: dict[str, Any]
    seeds: list[int]
    space: dict[str, Any]
    trials: list[Trial] = []

    @property
    def best(self) -> Trial | None:
        return max((each for each in self.trials if each.state == "complete"), key=lambda t: t.score, default=None)


@dataclass(frozen=True)
class Tuning:
    """`config` is the best trial's file, once a trial is complete. `failures` maps a log to its cause."""

    trials: list[Trial]
    best: Trial | None
    config: Path
    failures: dict[Path, str]


class _Search:
    def __init__(self, out: Path, base: RunConfig, fixed: Mapping[str, Any], record: Record, notify: Notify) -> None:
        self.out, self.base, self.fixed, self.record, self.notify = out, base, fixed, record, notify
        self.distributions, self.failures = distributions(record.space, base), dict[Path, str]()
        self.observation_space, self.outputs = survey(base.spec).observation_space, Outputs(out, notify)
        self.study = optuna.create_study(
            direction="maximize",
            # A resumed search must not draw its first trials again.
            sampler=optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=len(record.trials)),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
        )
        self.asked: dict[int, optuna.Trial] = {}
        for trial in record.trials[1:]:
            self.study.enqueue_trial(trial.params)
            self.asked[trial.number] = self.study.ask(self.distributions)
            for count in range(1, len(trial.scores) + 1):
                self.asked[trial.number].report(fmean(trial.scores[:count]), count)
            if trial.state != "running":
                self._tell(trial)

    def _tell(self, trial: Trial) -> None:
        if asked := self.asked.get(trial.number):
            state = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
            self.study.tell(asked, trial.score if trial.state == "complete" else None, state[trial.state])

    def _new_trial(self) -> Trial:
        trial = Trial(number=len(self.record.trials))
        if trial.number:
            self.asked[trial.number] = self.study.ask(self.distributions)
            trial.params = self.asked[trial.number].params
            trial.settings = chosen_settings(self.record.space, trial.params)
        self.record.trials.append(trial)
        self._save()
        return trial

    def _next_job(self, trial: Trial) -> Job:
        config, seed = trial_config(self.base, trial.settings, self.fixed), self.record.seeds[len(trial.scores)]
        check_memory(config.settings, self.observation_space)
        config = replace(config, options=config.options.model_copy(update={"cores": config.options.cores or 1}))
        return Job(self.out / "trials" / str(trial.number) / str(seed), with_seed(config, seed), config.flat(), False)

    def _end(self, trial: Trial, state: Any, error: str | None = None, log: Path | None = None) -> None:
        trial.state, trial.error = state, error
        self._tell(trial)
        if error:
            self.failures[log or self.out / "tuning.json"] = f"trial {trial.number}: {error}"
        outcome = error or f"score {trial.score:.5g} on {len(trial.scores)} of {len(self.record.seeds)} seeds"
        self.notify(f"Trial {trial.number} {state}: {outcome}{', with an untrained policy' * trial.untrained}")

    def _score(self, trial: Trial, job: Job, error: str | None) -> None:
        if error or not (returns := read_episodes(job.folder).returns).size:
            self._end(trial, "failed", error or "no episode ended, so there is no score", job.log)
            return
        trial.untrained |= bool(job.folder.read_info().untrained)
        trial.scores.append(float(returns[-SCORE_WINDOW:].mean()))
        if asked := self.asked.get(trial.number):
            asked.report(trial.score, len(trial.scores))
        if len(trial.scores) == len(self.record.seeds):
            self._end(trial, "complete")
        elif asked and asked.should_prune():
            self._end(trial, "pruned")

    def _save(self) -> None:
        record = self.record
        rows = [
            [t.number, t.state, len(t.scores), t.score if t.scores else None]
            + [
                str(value) if isinstance(value, list | bool) else value
                for value in map(self._values(t).get, record.space)
            ]
            for t in record.trials
        ]
        table = Table(["trial", "state", "seeds", "score", *record.space], rows)
        self.outputs.write_text(self.out / "trials.csv", table.to_csv())
        if best := record.best:
            heading = f"# Trial {best.number}: mean score {best.score:.6g} on seeds {record.seeds}.\n"
            config = trial_config(self.base, best.settings, self.fixed)
            self.outputs.write_text(self.out / "best.yaml", heading + config.to_yaml())
        write_text(self.out / "tuning.json", record.model_dump_json(indent=1) + "\n")

    def _values(self, trial: Trial) -> dict[str, Any]:
        return self.record.base | trial.settings

    def run(self, launcher: Launcher, trials: int) -> None:
        """A trial is drawn only when there is room for it, so that it learns from as many others as it can."""
        waiting = [trial for trial in self.record.trials if trial.state == "running"]
        pending: dict[Future[str | None], tuple[Trial, Job]] = {}
        while waiting or pending or len(self.record.trials) < trials:
            if len(pending) < len(launcher.places) and (waiting or len(self.record.trials) < trials):
                trial = waiting.pop(0) if waiting else self._new_trial()
                try:
                    job = self._next_job(trial)
                    pending[launcher.submit(job)] = trial, job
                except InputError as error:
                    self._end(trial, "failed", str(error))
                    self._save()
                continue
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                trial, job = pending.pop(future)
                self._score(trial, job, future.result())
                self._save()
                waiting += [trial] if trial.state == "running" else []


def _resumed(out: Path, wanted: Record) -> Record:
    if not (out / "tuning.json").exists():
        if taken := next((name for name in ("best.yaml", "trials.csv", "trials") if (out / name).exists()), None):
            raise InputError(f"{out} is not a search, and already holds {taken}. Choose another --out.")
        return wanted
    record = read_json(Record, out / "tuning.json")
    old, new = ({**each.base, "seeds": each.seeds, "space": each.space} for each in (record, wanted))
    if changed := differences(old, new):
        raise InputError(f"{out} was searched with {changed}. A search does not mix settings: choose another --out.")
    for trial in record.trials:
        if trial.state == "failed":  # as in a study, the cause may have been mended
            trial.state, trial.error = "running", None
    return record


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def tune(
    env: str | None = None,
    *,
    trials: int,
    out: str | os.PathLike[str],
    seeds: int | Sequence[int] = 3,
    steps: int | str | None = None,
    config: StudySource = None,
    settings: Mapping[str, Any] | None = None,
    space: StudySource = None,
    jobs: int | None = None,
    ray: str | None = None,
    notify: Notify = silent,
) -> Tuning:
    """Search until `out` holds `trials` trials. `config` is the starting point, and `settings` are held fixed."""
    fixed, flags = settings or {}, {key: value for key, value in (("env", env), ("steps", steps)) if value is not None}
    base = resolve_config(merged(as_mapping(config), fixed, flags))
    if base.options.algo != "stro" and space is None:
        raise InputError(f"The default search is over STRO's settings. Give --space FILE for {base.options.algo}.")
    searched = default_space(base.flat()) if space is None else as_mapping(space)
    if not (searched := {key: values for key, values in searched.items() if key not in fixed}):
        raise InputError("There is nothing to search: the space is empty, or --set holds all of it fixed.")
    distributions(searched, base)
    listed = [seed + FIRST_SEED * isinstance(seeds, int) for seed in validated(Layer, {"seeds": seeds}).seeds or ()]
    if not 1 <= trials * len(listed) <= MAX_RUNS:
        raise InputError(f"{trials:,} trials of {len(listed)} seeds: a search holds from 1 to {MAX_RUNS:,} runs.")
    folder = Path(out)
    with RunFolder(folder).locked(), _quiet_optuna():
        record = _resumed(folder, Record(base=base.flat(), seeds=listed, space=searched))
        search = _Search(folder, base, fixed, record, notify)
        with launching([Job(folder, base)], jobs, ray, notify) as launcher:
            search.run(launcher, trials)
    return Tuning(record.trials, record.best, folder / "best.yaml", search.failures)
