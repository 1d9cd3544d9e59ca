"""Steps per second of STRO, beside the bare simulator and SB3's stock algorithms. Run it on an idle Linux machine.

    python scripts/benchmark_speed.py [mujoco] [cores] [atari] [cases] [memory] [--repeats N]

Each measurement has a process of its own, pinned to its cores, and times learning without start-up. Repeats are
interleaved, and each ratio is taken within one repeat. The tables go to the screen and into docs/speed.md.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch._dynamo  # the first optimiser imports it, which would cost each forked measurement a second
from gymnasium import spaces
from pages import fill, markdown
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from threadpoolctl import threadpool_limits

from stro import STRO

CORES = sorted(os.sched_getaffinity(0))
PONG = "PongNoFrameskip-v4"
BASELINE_STEPS = 4096
Measure = Callable[[], float]


def pinned(measure: Measure, cores: int = 1) -> float:
    def work() -> None:
        os.sched_setaffinity(0, CORES[-cores:])
        threadpool_limits(1, "blas")
        torch.set_num_threads(cores)
        results.put(measure())

    context = multiprocessing.get_context("fork")
    results, process = context.SimpleQueue(), context.Process(target=work)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("A measurement failed.")
    return results.get()


def bare(env_id: str, steps: int) -> float:
    """One Gymnasium environment, with random actions drawn beforehand."""
    env = gym.make(env_id)
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape)).astype(np.float32)
    began = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - began)


def bare_atari(steps: int) -> float:
    env = ale_py.AtariVectorEnv("pong", num_envs=16, num_threads=len(os.sched_getaffinity(0)))
    env.reset(seed=0)
    began = time.perf_counter()
    for actions in np.random.default_rng(0).integers(6, size=(steps // 16, 16)):
        env.step(actions)
    return steps / (time.perf_counter() - began)


def call(make: Callable[[], Any], steps: int, warm_up: int = 0, callback: Callable[[], Any] = lambda: None) -> float:
    model, hook = make(), callback()
    model.learn(warm_up)
    start, began = model.num_timesteps, time.perf_counter()
    model.learn(steps, hook, reset_num_timesteps=False)
    return (model.num_timesteps - start) / (time.perf_counter() - began)


def start_command(out: str, arguments: str) -> subprocess.Popen[bytes]:
    line = [sys.executable, "-m", "stro", "train", "--out", out, *arguments.split()]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def command(arguments: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        if start_command(out, arguments).wait():
            raise RuntimeError(f"stro train {arguments} failed")
        info = json.loads(Path(out, "run.json").read_text())
    return info["steps"] / info["seconds"]


def repeated(measures: dict[str, Measure | tuple[Measure, int]], repeats: int) -> dict[str, np.ndarray]:
    rounds = [[pinned(*m) if isinstance(m, tuple) else pinned(m) for m in measures.values()] for _ in range(repeats)]
    return dict(zip(measures, np.array(rounds).T, strict=True))


def spread(values: np.ndarray, form: str) -> str:
    middle, ends = format(statistics.median(values), form), [format(end, form) for end in (min(values), max(values))]
    return middle if ends[0] == ends[1] else f"{middle} ({ends[0]} to {ends[1]})"


def mujoco(repeats: int) -> Iterator[list[str]]:
    columns = {}
    for env, steps in {"HalfCheetah-v5": 102_400, "Hopper-v5": 51_200, "Ant-v5": 25_600}.items():
        measures: dict[str, Any] = {"Bare Gymnasium": partial(bare, env, steps // 2)}
        for algorithm, count in ((PPO, BASELINE_STEPS), (TRPO, BASELINE_STEPS), (STRO, steps)):
            name, preset = algorithm.__name__, "tuned" if algorithm is STRO else "stock"
            measures[f"{name}, Python"] = partial(call, partial(algorithm, "MlpPolicy", env, seed=0), count)
            arguments = f"--env {env} --algo {name.lower()} --preset {preset} --steps {count}"
            measures[f"{name}, command"] = partial(command, arguments)
        columns[env] = repeated(measures, repeats)
    yield ["Steps/s", *columns]
    for name in measures:
        yield [name, *(spread(rates[name], ",.0f") for rates in columns.values())]
    for way in ("Python", "command"):
        for other, label, form in (
            ("PPO, Python", "over stock PPO", ".1f"),
            ("Bare Gymnasium", "share of bare", ".0%"),
        ):
            ratios = (spread(rates[f"STRO, {way}"] / rates[other], form) for rates in columns.values())
            yield [f"**STRO, {way}: {label}**", *ratios]


def cores(repeats: int) -> Iterator[list[str]]:
    yield ["Environment", "1 core, steps/s", "2 cores, steps/s", "Ratio"]
    for env, steps in {"Ant-v5": 61_440, "Humanoid-v5": 51_200}.items():
        measures = {n: (partial(command, f"--env {env} --steps {steps} --cores {n}"), int(n)) for n in "12"}
        one, two = repeated(measures, repeats).values()
        yield [env, spread(one, ",.0f"), spread(two, ",.0f"), spread(two / one, ".2f")]


def atari(repeats: int) -> Iterator[list[str]]:
    def zoo_ppo() -> PPO:
        env = VecFrameStack(make_atari_env(PONG, 8, seed=0), 4)
        return PPO("CnnPolicy", env, 2.5e-4, 128, 256, 4, clip_range=0.1, ent_coef=0.01, seed=0)

    # K-FAC inverts its largest factor at each of the first ten updates, and at every twentieth after that.
    stro = partial(call, partial(STRO, "CnnPolicy", PONG, seed=0), 20 * 512, warm_up=11 * 512)
    stock, one, two = "Stock PPO, the zoo's settings", "STRO, Python", "STRO, Python, 2 cores"
    measures = {
        "Bare AtariVectorEnv": partial(bare_atari, 4096),
        "Bare AtariVectorEnv, 2 cores": (partial(bare_atari, 4096), 2),
        stock: partial(call, zoo_ppo, 1024),
        "PPO on our network and back end": partial(command, f"--env {PONG} --algo ppo --steps 2048"),
        one: stro,
        "STRO, command, first 16k steps": partial(command, f"--env {PONG} --steps 16384"),
        two: (stro, 2),
    }
    rates = repeated(measures, repeats)
    yield ["Pong", "Steps/s", "Over stock PPO"]
    for name, values in rates.items():
        yield [name, spread(values, ",.0f"), spread(values / rates[stock], ".1f")]
    yield ["**STRO, 2 cores over 1**", spread(rates[two] / rates[one], ".2f"), ""]


def dict_observations() -> gym.Env:
    parts = spaces.Dict({"position": spaces.Box(-np.inf, np.inf, (2,)), "velocity": spaces.Box(-np.inf, np.inf, (2,))})
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: {"position": x[::2], "velocity": x[1::2]}, parts
    )


def multi_discrete_actions() -> gym.Env:
    return gym.wrappers.DiscretizeAction(gym.make("Reacher-v5"), bins=5, multidiscrete=True)


def cases(repeats: int) -> Iterator[list[str]]:
    """The same program, with only the class changed."""
    cartpole = partial(gym.make, "CartPole-v1")

    def evaluation() -> EvalCallback:
        return EvalCallback(make_vec_env("Pendulum-v1"), eval_freq=256, n_eval_episodes=2, verbose=0)

    programs: dict[str, tuple[str, Callable[[], Any], dict[str, Any]]] = {
        "One env": ("MlpPolicy", cartpole, {}),
        "8 envs": ("MlpPolicy", partial(make_vec_env, cartpole, 8), {}),
        "Dict observations, 8 envs": ("MultiInputPolicy", partial(make_vec_env, dict_observations, 8), {}),
        "MultiDiscrete actions, 8 envs": ("MlpPolicy", partial(make_vec_env, multi_discrete_actions, 8), {}),
        "512x512 network, 8 envs": ("MlpPolicy", partial(make_vec_env, cartpole, 8), {"net_arch": [512, 512]}),
        "ELU activations, one env": ("MlpPolicy", cartpole, {"activation_fn": torch.nn.ELU}),
        "EvalCallback, 8 envs": ("MlpPolicy", partial(make_vec_env, "Pendulum-v1", 8), {}),
    }
    yield ["Program", "PPO, steps/s", "STRO, steps/s", "Ratio"]
    for name, (policy, env, network) in programs.items():
        hook = evaluation if "Eval" in name else lambda: None
        rollout = {} if "one env" in name.lower() else {"n_steps": 256}
        ppo = partial(lambda *a, **k: PPO(a[0], a[1](), **k), policy, env, policy_kwargs=network, seed=0, **rollout)
        stro = partial(lambda *a, **k: STRO(a[0], a[1](), **k), policy, env, policy_kwargs=network, seed=0)
        measures = {"PPO": partial(call, ppo, 2048, callback=hook), "STRO": partial(call, stro, 16_384, callback=hook)}
        theirs, ours = repeated(measures, repeats).values()
        yield [name, spread(theirs, ",.0f"), spread(ours, ",.0f"), spread(ours / theirs, ".1f")]


def memory(_: int) -> Iterator[list[str]]:
    runs = {
        "HalfCheetah, 400k steps": "--env HalfCheetah-v5 --steps 400k",
        "Humanoid, 100k steps": "--env Humanoid-v5 --steps 100k",
        "Pong, every trial rejected": f"--env {PONG} --steps 10k --set accept_ratio=5 --set expand_ratio=5",
    }
    yield ["Run", "Peak by half time, MB", "Peak, MB", "Checkpoints' share of the time"]
    for name, arguments in runs.items():
        with tempfile.TemporaryDirectory() as out:
            process, peaks = start_command(out, arguments), []
            while process.poll() is None and psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE:
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peaks += [int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("VmHWM")]
                time.sleep(0.1)
            process.wait()
            info = json.loads(Path(out, "run.json").read_text())
        share = info["checkpoint_seconds"] / info["seconds"]
        yield [name, f"{peaks[len(peaks) // 2]:.0f}", f"{peaks[-1]:.0f}", f"{share:.1%}"]


SECTIONS = {section.__name__: section for section in (mujoco, cores, atari, cases, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        fill("speed.md", section, table := markdown(*SECTIONS[section](options.repeats)))
        print(table, flush=True)
