"""Rebuild the manual's tables and plots of scores from the study summaries in docs/results/.

publish_study.py puts a study's summary there.
"""

from functools import partial

from benchmark_races import against_sac_runs, headline, task_by_task
from benchmark_tables import (
    ON_POLICY_PUBLISHED,
    SAC_PUBLISHED,
    against_published,
    atari_games,
    relative_scores,
    scores,
    side_by_side,
)
from pages import DOCS, fill

from stro import studies
from stro.studies.report.summary import Summary

RESULTS = DOCS / "results"
put = partial(fill, "benchmarks.md")


def read(*names: str) -> Summary:
    return Summary(cells=[cell for name in names for cell in studies.read_summary(RESULTS / f"{name}.json").cells])


def mujoco() -> None:
    summary, rates = read("mujoco", "mujoco-zoo"), read("rates", "rates-sac")
    put("mujoco", scores(summary))
    put("published", against_published(summary, {"Best on-policy": ON_POLICY_PUBLISHED, "SAC": SAC_PUBLISHED}))
    put("published, half", against_published(read("mujoco-500k"), {"SAC at 1M": SAC_PUBLISHED}))
    put("against the better", task_by_task(summary, rates, ["PPO", "TRPO"]))
    put("against SAC", task_by_task(summary, rates, ["SAC"]))
    fill("../README.md", "headline", headline(summary, rates))


def mujoco_figures() -> None:
    summary = read("mujoco")
    figure = studies.FIGURES["curves_steps"](summary)
    for env, panel in zip(summary.envs, figure.axes, strict=True):
        if score := SAC_PUBLISHED.get(env):
            panel.axhline(score, color="#555555", linewidth=0.8)
            panel.annotate("SAC at 1M", (0, score), (3, 2), textcoords="offset points", color="#555555", fontsize=8)
            panel.set_ylim(top=max(panel.get_ylim()[1], 1.12 * score))
    studies.save_figure(figure, RESULTS / "mujoco-steps.png")
    one_run = summary.select(["Hopper-v5"], ["STRO"]).model_copy(deep=True)
    del one_run.cells[0].runs[1:]
    studies.save_figure(studies.FIGURES["trust_region"](one_run), RESULTS / "trust-region.png")


if __name__ == "__main__":
    mujoco()
    mujoco_figures()
    put("SAC runs", against_sac_runs(read("sac")))
    put("control", scores(read("control")))
    for surrogate in ("learned", "sampled"):
        put(f"ablation {surrogate}", relative_scores(read(f"ablation-{surrogate}")))
    put("atari", atari_games(read("atari")))
    studies.save_figure(studies.FIGURES["curves_steps"](read("atari")), RESULTS / "atari-steps.png")
    put("preconditioners", side_by_side(read("preconditioners")))
