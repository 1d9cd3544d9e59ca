"""What a run tells the outside, and how it is stopped: callbacks, trackers, `info` and `stop_at`."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stro.errors import InputError
from stro.runs.evaluate import evaluate, open_run
from stro.runs.infos import MAX_KEYS, numbers_in
from stro.runs.logs import Log
from stro.runs.reporting import silent
from stro.runs.train import resume, train
from tests.runs.test_train import assert_same_run, config, crash_at, rows


class Witness(BaseCallback):
    """Dumps the logger at each turn, as EvalCallback may."""

    ended = False

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.logger.dump(self.num_timesteps)

    def _on_training_end(self):
        self.ended = True
        self.logger.dump(self.num_timesteps)


class Reports(gym.Wrapper):
    """Every other episode of Counter succeeds, and a key appears late."""

    def step(self, action):
        *result, info = self.env.step(action)
        calls = self.unwrapped.calls
        return *result, info | {"is_success": np.bool_(calls % 8 == 0)} | ({"Late": 0.5} if calls > 40 else {})


@pytest.mark.parametrize("algo", ["stro", "ppo"])
def test_callbacks_see_every_step_and_change_nothing(algo, tmp_path):
    saving = {"save_freq": 64, "save_path": str(tmp_path / "saved")}
    listed = [{"stable_baselines3.common.callbacks:CheckpointCallback": saving}]
    train(config(algo=algo, steps=256, callbacks=listed), tmp_path / "with", callbacks=(witness := Witness()))
    train(config(algo=algo, steps=256), tmp_path / "without")
    assert (witness.n_calls, witness.ended) == (64, True) and (tmp_path / "saved/rl_model_256_steps.zip").exists()
    assert_same_run(tmp_path / "with", tmp_path / "without")


def test_a_callback_may_end_the_run_and_evaluation_never_loads_it(tmp_path):
    stop = {"stable_baselines3.common.callbacks:StopTrainingOnMaxEpisodes": {"max_episodes": 2}}
    info = train(config(algo="ppo", callbacks=[stop]), tmp_path)
    assert info.status == "done" and info.steps < 1024
    file = tmp_path / "config.yaml"
    file.write_text(file.read_text().replace("stable_baselines3.common.callbacks", "absent"))
    stored, model = open_run(tmp_path)
    assert evaluate(model, stored.spec, 1).mean > 0
    with pytest.raises(InputError, match="Cannot import absent"):
        resume(tmp_path)


def test_only_callback_classes_are_accepted():
    with pytest.raises(InputError, match="not a subclass of stable_baselines3's BaseCallback"):
        config(callbacks=["gymnasium.wrappers:TimeLimit"])


def test_info_reaches_the_logs_and_evaluation(tmp_path):
    values = {"env_kwargs": {"truncate": 4}, "wrappers": ["tests.runs.test_callbacks:Reports"], "eval_every": 256}
    train(config("Counter", steps=256, **values), tmp_path)
    episodes = rows(tmp_path / "episodes.csv")
    assert [row["info/Late"] for row in episodes] == [""] * 40 + ["0.5"] * 24
    assert [(row["info/age"], row["info/is_success"]) for row in episodes[3:5]] == [("4", "0"), ("4", "1")]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [board.Scalars(key)[-1].value for key in ("info/age", "rollout/success_rate", "eval/info/age")]
    assert found == [4, 0.5, 4] and rows(tmp_path / "evaluations.csv")[0]["info/is_success"] == "0"


def test_only_numbers_are_taken_from_info():
    info = {"a": np.float32([2]), "b": {"c": True}, 'd,"\n': 1, "e": "7", "f": np.zeros(2), "g": np.nan, "episode": {}}
    assert numbers_in(info) == {"a": 2, "b/c": 1, "d___": 1}


def test_a_new_column_keeps_a_persons_layout_and_their_number_is_bounded(tmp_path):
    (file := tmp_path / "log.csv").write_bytes(b'My run\r\nnote;Step;return\r\n"a;\nb";1;0,5\r\n')
    log = Log(file, ("step", "return"), 1)
    with log.opened(silent):
        log.append([(2, 1.5)], [{"x": 0.25, "X": 1}])
        assert file.read_bytes() == b'My run\r\nnote;Step;return;info/x;info/X\r\n"a;\nb";1;0,5;;\r\n;2;1,5;0,25;1\r\n'
        log.append([(3, 0)], [{f"key{i}": i for i in range(2 * MAX_KEYS)}])
    assert len(Log(file, ("step", "return"), 3).sheet.names) == 3 + MAX_KEYS


@pytest.mark.parametrize("more", [{}, {"eval_every": 256, "eval_episodes": 2}])
def test_stop_at_ends_the_run_until_it_is_raised(more, tmp_path):
    info = train(config(steps=20_000, stop_at=30, **more), tmp_path, callbacks=[witness := Witness()])
    assert (info.status, info.reached, witness.ended) == ("done", 30, True) and info.steps < 20_000
    if more:
        means = [float(row["mean"]) for row in rows(tmp_path / "evaluations.csv")]
        assert max(means[:-1], default=0) < 30 <= means[-1]
    else:
        assert np.mean([float(row["return"]) for row in rows(tmp_path / "episodes.csv")[-100:]]) >= 30
    assert resume(tmp_path).steps == info.steps
    file = tmp_path / "config.yaml"
    file.write_text(file.read_text().replace("stop_at: 30.0", "stop_at: 600"))
    assert resume(tmp_path, steps=info.steps + 128).steps == info.steps + 128


def test_wandb_gets_the_settings_and_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    wandb, seen = pytest.importorskip("wandb"), {}
    wanted = config(steps=256, mu=0.2, callbacks=["stro.runs.trackers:WandB"])
    train(wanted, tmp_path / "run", lambda _: seen.update(wandb.run.config))
    wandb.teardown()
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert seen == wanted.flat() and b"rollout/ep_rew_mean" in record.read_bytes()


def test_mlflow_keeps_one_run_through_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    with pytest.raises(ZeroDivisionError):
        train(config(steps=512, mu=0.2, callbacks=["stro.runs.trackers:MLflow"]), "run", crash_at(384))
    resume("run", steps=640)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlruns/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("stro").experiment_id])
    assert (run.info.status, run.data.params["mu"], run.data.tags["steps"]) == ("FINISHED", "0.2", "640")
    assert "learning_rate" not in run.data.params
    assert client.get_metric_history(run.info.run_id, "rollout/ep_rew_mean")[-1].step == 640
