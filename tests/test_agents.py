"""The published agents open and play. Floors are loose, since another CPU rounds differently."""

from pathlib import Path

import pytest

from stro.runs.evaluate import evaluate, open_run

AGENTS = Path(__file__).parents[1] / "agents"
# Well above what an untrained policy gets in 300 steps.
FLOORS = {
    "Ant-v5": 600,
    "HalfCheetah-v5": 600,
    "Hopper-v5": 600,
    "Humanoid-v5": 1000,
    "PongNoFrameskip-v4": 0,
    "Swimmer-v5": 60,
    "Walker2d-v5": 500,
}


@pytest.mark.parametrize("folder", sorted(AGENTS.iterdir()), ids=lambda folder: folder.name)
def test_agent_plays(folder):
    config, model = open_run(folder)
    assert max(evaluate(model, config.spec, episodes=2, max_steps=300).returns) > FLOORS[folder.name]
