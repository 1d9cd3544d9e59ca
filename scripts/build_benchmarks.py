"""Rebuild the tables and plots of docs/benchmarks.md from the study summaries in docs/results/.

publish_study.py puts a study's summary there.
"""

from functools import partial

from benchmark_tables import (
    against_baseline,
    against_matched,
    against_published,
    as_far_as,
    atari_games,
    relative_scores,
    side_by_side,
)
from pages import DOCS, fill, markdown

from stro import studies
from stro.studies.report.summary import Summary

RESULTS = DOCS / "results"
put = partial(fill, "benchmarks.md")


def read(name: str) -> Summary:
    return studies.read_summary(RESULTS / f"{name}.json")


def table(name: str, summary: Summary) -> str:
    return studies.TABLES[name](summary).to_markdown()


def plot(name: str, summary: Summary, axis: str = "steps") -> None:
    studies.save_figure(studies.FIGURES[f"curves_{axis}"](summary), RESULTS / f"{name}-{axis}.png")


def mujoco() -> None:
    matched, zoo, stock = read("mujoco"), read("mujoco-zoo"), read("stock-rates")
    both = Summary(cells=matched.cells + zoo.cells)
    for name in ("scores", "verdicts"):
        put(f"mujoco {name}", table(name, matched))
    put("zoo", against_matched(zoo, matched))
    put("published", against_published(matched))
    put("against the better", against_baseline(both, stock, ["PPO", "TRPO"]))
    put("against PPO", against_baseline(both, stock, ["PPO"]))
    plot("mujoco", both, "steps")
    plot("mujoco", matched, "seconds")


def ablation() -> None:
    summary = read("ablation")
    head = ["Variant", *summary.envs, "Relative score"]
    parts = ["no ratio test", "fixed radius", "no forced acceptance", "no σ", "paper"]
    put("ablation", markdown(head, *relative_scores(summary, "STRO", parts)))
    starts = {name: [f"{name}, tenfold radius", f"{name}, tenth radius"] for name in ("STRO", "TRPO")}
    put("radius", markdown(head, *(row for name in starts for row in relative_scores(summary, name, starts[name]))))


def atari() -> None:
    summary = read("atari")
    put("atari scores", atari_games(summary))
    put("atari trpo", as_far_as(summary, "PongNoFrameskip-v4", "TRPO"))
    plot("atari", summary)


if __name__ == "__main__":
    mujoco()
    ablation()
    atari()
    put("preconditioners", side_by_side(read("preconditioners")))
