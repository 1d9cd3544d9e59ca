"""Run a study on a real two-node Ray cluster, kill a node under it, and compare the results with a local study's.

    python scripts/check_ray_cluster.py [--json docs/results/ray_cluster.json]

Linux only. The script moves into network, process and mount namespaces of its own: nothing can reach beyond
loopback, no process outlives it, and the nodes see neither the caller's files nor each other's runs.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# Ray takes 127.0.0.1 for an order to find the machine's outside address.
HOSTS = {"head": "127.0.0.2", "second": "127.0.0.3"}
ADDRESS = f"{HOSTS['head']}:6379"
STEPS, SEEDS = 8192, 2
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # for this cluster alone
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# The environment comes in two files, and both have to travel. On the node that will die, it stalls half-way.
MODULES = {
    "my_env.py": """
import gymnasium
gymnasium.register("MyPole-v0", "my_pole:MyPole", max_episode_steps=200)
""",
    "my_pole.py": """
import os, time
from gymnasium.envs.classic_control import CartPoleEnv

class MyPole(CartPoleEnv):
    steps = 0

    def step(self, action):
        MyPole.steps += 1
        if MyPole.steps == 4500 and os.environ.get("DOOMED_NODE"):
            time.sleep(3600)
        return super().step(action)
""",
}


def start_node(root: Path, name: str, *options: str, **variables: str) -> subprocess.Popen[bytes]:
    """In a mount namespace in which the caller's folder is empty, and the temporary folder is the node's own."""
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
    ray += [f"--node-ip-address={HOSTS[name]}", f"--object-store-memory={80 * 2**20}", *options]
    hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$TMPDIR" && shift && exec "$@"'
    with (root / f"{name}.log").open("wb") as log:
        node = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", hide, "sh", str(root / "caller"), *ray],
            cwd=root,
            env=os.environ | {"TMPDIR": str(root / "node")} | variables,
            stdout=log,
            stderr=log,
        )
    wait_for(lambda: b"Ray runtime started" in (root / f"{name}.log").read_bytes(), node, root / f"{name}.log")
    return node


def wait_for(condition, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{log.name}:\n{log.read_text()}")
        time.sleep(0.2)


def kill_node(node: subprocess.Popen[bytes]) -> None:
    processes = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
    for stop in (psutil.Process.suspend, psutil.Process.kill):  # all at once, as when the power fails
        for process in processes:
            stop(process)


def compare(root: Path, out: str, *options: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "stro", "compare", "--env", "my_env:MyPole-v0", "--algo", "stro", "--out", out]
    command += ["--seeds", str(SEEDS), "--steps", str(STEPS), "--set", "checkpoint_seconds=0", *options]
    with (root / f"{out}.log").open("wb") as log:
        return subprocess.Popen(command, cwd=root / "caller", stdout=log, stderr=log)


def outcome(run: Path) -> dict[str, object]:
    episodes = [line.rpartition(",")[0] for line in (run / "episodes.csv").read_text().splitlines()]  # without times
    return {"episodes": episodes, **{name: (run / name).read_text() for name in ("updates.csv", "evaluation.json")}}


def check(root: Path) -> dict[str, object]:
    for name in ("caller", "node"):
        (root / name).mkdir()
    for name, text in MODULES.items():
        (root / "caller" / name).write_text(text)
    start_node(root, "head", "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={root / 'ray'}")
    doomed = start_node(root, "second", f"--address={ADDRESS}", DOOMED_NODE="1")

    def checkpoints() -> list[int]:
        return sorted(json.loads(file.read_text())["steps"] for file in root.glob("caller/cluster/*/*/*/run.json"))

    study, log = compare(root, "cluster", "--ray", ADDRESS), root / "cluster.log"
    wait_for(lambda: len(steps := checkpoints()) == SEEDS and 0 < steps[0] < STEPS == steps[-1], study, log)
    killed_at = checkpoints()[0]
    kill_node(doomed)
    if study.wait(180) or compare(root, "local", "--jobs", "1").wait(180):
        sys.exit("".join(file.read_text() for file in (log, root / "local.log") if file.exists()))
    cluster, local = (sorted(root.glob(f"caller/{name}/*/STRO/*")) for name in ("cluster", "local"))
    return {
        "runs": len(cluster),
        "steps": STEPS,
        "checkpoint_when_the_node_was_killed": killed_at,
        "workers_lost": log.read_text().count("was lost"),
        "equal_to_local": [outcome(run) for run in cluster] == [outcome(run) for run in local],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the result to this file")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        with tempfile.TemporaryDirectory(prefix="stro-", dir="/tmp") as root:  # Ray's sockets need a short path
            command = [*UNSHARE, sys.executable, __file__, *sys.argv[1:], "--inside", root]
            sys.exit(subprocess.run(command, env=os.environ | RAY_SETTINGS).returncode)
    if any(each.isup for each in psutil.net_if_stats().values()):
        sys.exit("This is not an empty network namespace, so no cluster is started.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    result = check(arguments.inside)
    print(text := json.dumps(result, indent=1))
    if arguments.json:
        arguments.json.write_text(text + "\n")
    sys.exit(not (result["equal_to_local"] and result["workers_lost"] and result["runs"] == SEEDS))


if __name__ == "__main__":
    main()
