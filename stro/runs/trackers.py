"""Callbacks that copy a run's settings and log to Weights & Biases or MLflow. stro depends on neither."""

import hashlib
import importlib
import os
import re
import time
from abc import abstractmethod
from numbers import Real
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter

from stro.errors import InputError
from stro.runs.callbacks import RunCallback
from stro.runs.resuming import MAY_CHANGE


def _package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed. Run: pip install {name}") from None


class Tracker(RunCallback, KVWriter):
    """It gets every row that TensorBoard gets."""

    def _on_training_start(self) -> None:
        self.begin()
        self.logger.output_formats.append(self)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self.log({key: float(value) for key, value in key_values.items() if isinstance(value, Real)}, step)

    def close(self) -> None:
        """The run closes its logger however it ends, and after it has said how in run.json."""
        self.end(self.folder.read_info().status == "done")

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def log(self, numbers: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def end(self, done: bool) -> None: ...


class WandB(Tracker):
    """`arguments` go to `wandb.init`. It is offline, in the run's folder, unless they or W&B's variables differ."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self._wandb, self._arguments = _package("wandb"), arguments

    def begin(self) -> None:
        path = self.folder.path.resolve()
        defaults = {"mode": os.environ.get("WANDB_MODE", "offline"), "dir": os.environ.get("WANDB_DIR", str(path))}
        defaults |= {"name": path.name, "group": f"{path.parent.name}/{path.name}"}
        self._run = self._wandb.init(**defaults | self._arguments)
        self._run.config.update(self.config.flat(), allow_val_change=True)

    def log(self, numbers: dict[str, float], step: int) -> None:
        self._run.log(numbers, step=step)

    def end(self, done: bool) -> None:
        self._run.finish(exit_code=0 if done else 1)


class MLflow(Tracker):
    """Without a `uri` or MLFLOW_TRACKING_URI, it keeps an SQLite store in `folder`."""

    def __init__(self, experiment: str = "stro", folder: str = "mlruns", uri: str | None = None) -> None:
        super().__init__()
        self._mlflow, self._experiment, self._store = _package("mlflow"), experiment, Path(folder).resolve()
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI")

    def begin(self) -> None:
        if not self._uri:
            self._store.mkdir(parents=True, exist_ok=True)
        self._client = client = self._mlflow.MlflowClient(self._uri or f"sqlite:///{self._store / 'mlflow.db'}")
        found = client.get_experiment_by_name(self._experiment)
        artifacts = None if self._uri else self._store.as_uri()
        experiment = found.experiment_id if found else client.create_experiment(self._experiment, artifacts)
        path, settings = self.folder.path.resolve(), self.config.flat()
        # The newest run of this folder is the one that is being resumed.
        tag = hashlib.sha256(os.fsencode(path)).hexdigest()
        earlier = self.model.num_timesteps and client.search_runs([experiment], f"tags.stro_folder = '{tag}'")
        run = earlier[0] if earlier else client.create_run(experiment, tags={"stro_folder": tag}, run_name=path.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        # MLflow's parameters cannot change, so they keep their first values, and tags hold the present ones.
        entities = self._mlflow.entities
        params = [entities.Param(key, str(value)) for key, value in settings.items() if key not in run.data.params]
        client.log_batch(self._id, params=params, tags=[entities.RunTag(k, str(settings[k])) for k in MAY_CHANGE])

    def log(self, numbers: dict[str, float], step: int) -> None:
        metric, now = self._mlflow.entities.Metric, int(1000 * time.time())
        named = {re.sub(r"[^\w /-]", "_", key): value for key, value in numbers.items()}
        self._client.log_batch(self._id, [metric(key, value, now, step) for key, value in named.items()])

    def end(self, done: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if done else "KILLED")
