"""Which baseline a variant is measured against, and what each baseline really ran with."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from stro.runs.baselines.peers import class_name
from stro.settings.baselines import SAC_WIDTHS
from stro.settings.schemas import MLP_WIDTHS
from stro.studies.report.summary import Cell, Summary

# Those that give PPO none of STRO's choices.
OWN_PRESETS = ("usual", "stock", "zoo")
STATED = (
    *("preset", "n_envs", "n_steps", "gamma", "gae_lambda", "learning_rate", "linear_decay", "batch_size", "n_epochs"),
    *("clip_range", "target_kl", "ent_coef", "buffer_size", "train_freq", "gradient_steps"),
)
NORMALISED = {True: "observations, rewards", "floats": "float observations, rewards", False: "off"}


def rivals(summary: Summary) -> dict[str, dict[str, Cell]]:
    """By name and environment. The baselines that run one library's algorithm count as one: the best of them there."""
    groups: dict[tuple[str, str], list[Cell]] = {}
    for name in summary.baselines:
        for cell in summary.cells:
            if cell.variant == name and cell.scored:
                groups.setdefault((cell.algo, name if cell.algo == "stro" else ""), []).append(cell)
    found = {}
    for (algo, _), cells in groups.items():
        count = len({cell.variant for cell in cells})
        name = cells[0].variant if count == 1 else f"the {'better' if count == 2 else 'best'} {algo.upper()}"
        found[name] = {cell.env: cell for cell in sorted(cells, key=lambda cell: cell.scores.mean())}
    return found


def baseline_notes(summary: Summary) -> Iterator[str]:
    """Which form of a baseline counts on each environment, and which baselines could not run."""
    for name, best in rivals(summary).items():
        for env in (env for env in summary.envs if env in best and name not in summary.variants):
            yield f'On {env}, {name} is the variant "{best[env].variant}".'
    yield from map(str, summary.left_out)


def fairness_notes(summary: Summary) -> Iterator[str]:
    for env in summary.envs:
        cells = [cell for cell in summary.of_env(env) if cell.scored]
        presets = [cell.settings.get("preset") for cell in cells if cell.algo == "ppo"]
        if presets and not set(presets) & set(OWN_PRESETS) and any(cell.algo == "stro" for cell in cells):
            yield (
                "PPO has results only with STRO's discount, network and initial noise, which may suit it far less "
                "than SB3's defaults do. A variant with `algo: ppo, preset: usual` tries those."
            )
            return


def _layers(settings: Mapping[str, Any]) -> str:
    sac = settings["algo"] == "sac"
    actor, critic = settings.get("net_arch"), settings.get("critic_arch")
    actor = list(SAC_WIDTHS if sac else MLP_WIDTHS) if actor is None else actor
    text = f"{actor}, critic {critic}" if critic not in (None, actor) else str(actor)
    return f"{text}, {settings.get('activation')}"


def stated_settings(cell: Cell) -> dict[str, Any]:
    """The settings that matter most, with the value that each null stands for."""
    settings, memory = cell.settings, cell.settings.get("memory") == "lstm"
    stated = {"class": class_name(cell.algo, settings.get("masks") is True, memory), "layers": _layers(settings)}
    stated["VecNormalize"] = NORMALISED[settings.get("normalize", False)]
    if cell.algo != "sac":
        log_std = settings.get("log_std_init")
        stated["initial std"] = "a quarter of the range" if log_std is None else f"{math.exp(log_std):.3g}"
    keys = [key for key in (*STATED, *["lstm_size"] * memory) if settings.get(key) is not None]
    return stated | {key: settings[key] for key in keys if cell.algo != "sac" or key not in ("n_steps", "gae_lambda")}
