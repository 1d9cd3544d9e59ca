"""Rebuild the tables and plots of docs/benchmarks.md from the study summaries in docs/results/.

To publish a study, copy its summary.json there under the name that this script reads.
"""

from statistics import geometric_mean

from pages import DOCS, fill, markdown

from stro import studies
from stro.studies.summary import Summary

RESULTS = DOCS / "results"
# The best on-policy scores at 1M steps that we know of. docs/benchmarks.md names their sources.
PUBLISHED = {
    "HalfCheetah-v5": 5784,
    "Hopper-v5": 3372,
    "Walker2d-v5": 4502,
    "Ant-v5": 3554,
    "Swimmer-v5": 359,
    "Humanoid-v5": 3600,
}


def against_published(summary: Summary) -> str:
    rows, ratios = [], []
    for cell in summary.select(variants=["STRO"]).cells:
        ratios.append(cell.scores.mean() / PUBLISHED[cell.env])
        each = ", ".join(f"{score:,.0f}" for score in cell.scores)
        rows.append([cell.env, each, f"{PUBLISHED[cell.env]:,}", f"{ratios[-1]:.2f}"])
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}**"])
    return markdown(["Environment", "STRO, each seed", "Published", "Mean over published"], *rows)


def table(name: str, summary: Summary) -> str:
    return studies.TABLES[name](summary).to_markdown()


if __name__ == "__main__":
    names = "mujoco", "classic", "pong", "atari", "step-rules"
    mujoco, classic, pong, games, rules = (studies.read_summary(RESULTS / f"{name}.json") for name in names)
    fill("benchmarks.md", "classic scores", table("scores", classic))
    for name in ("scores", "reach", "verdicts"):
        fill("benchmarks.md", f"mujoco {name}", table(name, mujoco))
    fill("benchmarks.md", "published", against_published(mujoco))
    for axis in ("steps", "seconds"):
        studies.save_figure(studies.FIGURES[f"curves_{axis}"](mujoco), RESULTS / f"mujoco-{axis}.png")
    atari = Summary(cells=pong.cells + games.cells)
    fill("benchmarks.md", "atari scores", table("scores", atari))
    studies.save_figure(studies.FIGURES["curves_steps"](atari), RESULTS / "atari-steps.png")
    fill("benchmarks.md", "step rules", table("scores", rules))
