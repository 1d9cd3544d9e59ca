"""Add a study's runs to docs/results/NAME.json, which build_benchmarks.py reads.

    python scripts/publish_study.py STUDY_FOLDER NAME

A long study can so be run in parts, with `--env` and `--algo`, and on several machines. Runs that are already
there stay, unless the folder has the same seed, or other settings for their variant.
"""

import argparse

from pages import DOCS

from stro import studies
from stro.studies.report.summary import Summary


def merged(published: Summary, new: Summary) -> Summary:
    cells = {(cell.env, cell.variant): cell for cell in published.cells}
    for cell in new.cells:
        if runs := {run.seed: run for run in cell.runs if run.status != "not started"}:
            old = cells.get((cell.env, cell.variant))
            if old and old.settings == cell.settings:
                runs = {run.seed: run for run in old.runs} | runs
            cells[cell.env, cell.variant] = cell.model_copy(update={"runs": [runs[seed] for seed in sorted(runs)]})
    left_out = {(each.env, each.variant): each for each in (*published.left_out, *new.left_out)}
    absent = [each for key, each in left_out.items() if key not in cells]
    return Summary(named_baselines=new.named_baselines, left_out=absent, cells=list(cells.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("name")
    arguments = parser.parse_args()
    file = DOCS / "results" / f"{arguments.name}.json"
    published = studies.read_summary(file) if file.exists() else Summary(cells=[])
    studies.write_summary(merged(published, studies.summarise(arguments.study)), file)
