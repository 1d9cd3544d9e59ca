"""Steps per second of STRO, beside the bare simulator and SB3's stock algorithms. Run it on an idle Linux machine.

    python scripts/benchmark_speed.py [mujoco] [learned] [atari] [cases] [memory] [--repeats N]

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
from unittest.mock import patch

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch._dynamo  # the first optimiser imports it, which would cost each forked measurement a second
from gymnasium import spaces
from pages import fill, markdown
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from threadpoolctl import threadpool_limits

from stro import STRO

CORES = sorted(os.sched_getaffinity(0))
PONG = "PongNoFrameskip-v4"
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


def beside_a_busy_process(measure: Measure) -> float:
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        return measure()
    finally:
        busy.kill()


def training(env: str, steps: int, surrogate: str, cores: int = 1) -> Measure:
    """The warm-up passes Q's first fit, and the start of its worker."""
    make = partial(STRO, "MlpPolicy", env, n_envs=8, surrogate=surrogate, cores=cores, seed=0)
    return partial(call, make, steps, warm_up=20_480 if surrogate == "learned" else 2048 if steps < 20_000 else 8192)


def by_task(columns: dict[str, dict[str, np.ndarray]], ratios: list[tuple[str, str, str]]) -> Iterator[list[str]]:
    yield ["Steps/s", *columns]
    for name in next(iter(columns.values())):
        yield [name, *(spread(rates[name], ",.0f") for rates in columns.values())]
    for label, one, other in ratios:
        yield [f"**{label}**", *(spread(rates[one] / rates[other], ".2f") for rates in columns.values())]


BARE, PPO_ROW, ONE, TWO, BUSY = "Bare Gymnasium", "Stock PPO", "One core", "Two cores", "Two cores, one taken"


def mujoco(repeats: int) -> Iterator[list[str]]:
    columns = {}
    tasks = {"HalfCheetah": 40_960, "Hopper": 24_576, "Walker2d": 20_480, "Ant": 12_288, "Humanoid": 8192}
    for name, steps in tasks.items():
        two = training(env := f"{name}-v5", steps, "sampled", cores=2)
        measures = {
            BARE: partial(bare, env, steps // 2),
            PPO_ROW: partial(call, partial(PPO, "MlpPolicy", env, seed=0), 2048),
            ONE: training(env, steps, "sampled"),
            TWO: (two, 2),
            BUSY: (partial(beside_a_busy_process, two), 2),
        }
        columns[name] = repeated(measures, repeats)
    ratios = [("One core over bare", ONE, BARE), ("One core over PPO", ONE, PPO_ROW), ("Two cores over one", TWO, ONE)]
    yield from by_task(columns, [*ratios, ("With one taken, over one core", BUSY, ONE)])


def learned(repeats: int) -> Iterator[list[str]]:
    columns = {}
    for env in ("HalfCheetah-v5", "Hopper-v5", "Pendulum-v1"):
        measures = {
            "Stock SAC": partial(call, partial(SAC, "MlpPolicy", env, seed=0), 100, warm_up=110),
            ONE: training(env, 10_240, "learned"),
            TWO: (training(env, 10_240, "learned", cores=2), 2),
        }
        columns[env] = repeated(measures, repeats)
    yield from by_task(columns, [("One core over SAC", ONE, "Stock SAC"), ("Two cores over one", TWO, ONE)])


def in_float32(measure: Measure) -> float:
    with patch("stro.agent.policies.shortcuts.prefers_bfloat16", return_value=False):
        return measure()


def atari(repeats: int) -> Iterator[list[str]]:
    def zoo_ppo() -> PPO:
        env = VecFrameStack(make_atari_env(PONG, 8, seed=0), 4)
        return PPO("CnnPolicy", env, 2.5e-4, 128, 256, 4, clip_range=0.1, ent_coef=0.01, seed=0)

    # K-FAC inverts its largest factor at each of the first ten updates, and at every twentieth after that.
    stro = partial(call, partial(STRO, "CnnPolicy", PONG, n_envs=16, seed=0), 20 * 512, warm_up=11 * 512)
    stock, one, two = "Stock PPO, the zoo's settings", "STRO, Python", "STRO, Python, 2 cores"
    measures = {
        "Bare AtariVectorEnv": partial(bare_atari, 4096),
        stock: partial(call, zoo_ppo, 1024),
        one: stro,
        "STRO, Python, without bfloat16": partial(in_float32, stro),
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
    line = "--env CartPole-v1 --algo {} --steps {}".format
    measures = {
        "PPO": partial(command, line("ppo --preset stock", 2048)),
        "STRO": partial(command, line("stro", "40k")),
    }
    theirs, ours = repeated(measures, repeats).values()
    yield ["`stro train`", spread(theirs, ",.0f"), spread(ours, ",.0f"), spread(ours / theirs, ".1f")]


def memory(_: int) -> Iterator[list[str]]:
    runs = {
        "HalfCheetah, 80k steps": "--env HalfCheetah-v5 --steps 80k",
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


SECTIONS = {section.__name__: section for section in (mujoco, learned, atari, cases, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        fill("speed.md", section, table := markdown(*SECTIONS[section](options.repeats)))
        print(table, flush=True)
