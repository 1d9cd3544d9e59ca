import importlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import check_ray_cluster
from stro.errors import InputError
from stro.studies import compare
from stro.studies.launch.transfer import RunSnapshots, unpack, user_modules
from tests.studies.synthetic import write_run


def test_a_study_survives_the_loss_of_a_node_and_equals_a_local_one():
    try:
        subprocess.run([*check_ray_cluster.UNSHARE, "ip", "link", "set", "lo", "up"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray is started only in a network namespace of its own, and none can be made here")
    result = json.loads(subprocess.check_output([sys.executable, check_ray_cluster.__file__], timeout=600))
    assert result["equal_to_local"] and result["workers_lost"] == 1
    assert 0 < result["checkpoint_when_the_node_was_killed"] < result["steps"]


def test_a_wrong_address_is_refused_before_ray_starts(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        for address, message in {"local": "takes HOST:PORT", f"127.0.0.1:{ours.getsockname()[1]}": "answers"}.items():
            with pytest.raises(InputError, match=message):
                compare(out=tmp_path, envs=["CartPole-v1"], algos=["stro"], ray=address)


@pytest.mark.parametrize("kind", [RuntimeError, ConnectionError, ValueError])
def test_a_cluster_of_another_version_is_one_line_of_wrong_input(kind, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise kind("Version mismatch: The cluster was started with:\n    Ray: 2.40.0\nThis process has:\n  Ray: 2.61.0")

    monkeypatch.setattr("ray.init", refuse)
    with socket.create_server(("127.0.0.1", 0)) as ours, pytest.raises(InputError) as refusal:
        compare(out=tmp_path, envs=["CartPole-v1"], algos=["stro"], ray=f"127.0.0.1:{ours.getsockname()[1]}")
    assert str(refusal.value).endswith("The cluster was started with: Ray: 2.40.0 This process has: Ray: 2.61.0")


def test_snapshots_hold_what_changed_in_an_order_that_is_safe_to_cut(tmp_path):
    folder = write_run(tmp_path, [1.0])
    folder.checkpoint.write_bytes(b"1")
    folder.model.write_bytes(b"1")
    (tmp_path / ".model.zip.1.partial").touch()
    snapshots = RunSnapshots(tmp_path)
    first, *_, checkpoint, model, info = files = snapshots.take()
    assert (first, checkpoint, model, info, len(files)) == ("config.yaml", "checkpoint.zip", "model.zip", "run.json", 6)
    folder.checkpoint.write_bytes(b"22")
    assert snapshots.take() == {"checkpoint.zip": b"22"}


def test_each_file_of_the_replay_travels_once_and_with_its_checkpoint(tmp_path, monkeypatch):
    node, caller, read_bytes = tmp_path / "node", tmp_path / "caller", Path.read_bytes
    unpack({"checkpoint.zip": b"a b", "replay/a": b"a", "replay/b": b"b"}, node)
    snapshots = RunSnapshots(node)
    unpack(snapshots.take(), caller)
    unpack({"replay/c": b"c", "checkpoint.zip": b"b, c", "replay/a": None}, node)
    later = {"replay/d": b"d", "checkpoint.zip": b"b and d", "replay/c": None}

    def overtaken(file):
        data = read_bytes(file)
        if data == b"b, c":
            unpack(later, node)
        return data

    monkeypatch.setattr(Path, "read_bytes", overtaken)
    unpack(files := snapshots.take(), caller)
    assert list(files.items()) == [("replay/d", b"d"), ("checkpoint.zip", b"b and d"), ("replay/a", None)]
    assert {file.name for file in (caller / "replay").iterdir()} == {"b", "d"} and snapshots.take() == {}


def test_files_from_a_node_stay_in_their_folder(tmp_path):
    with pytest.raises(InputError, match="outside"):
        unpack({"../elsewhere": b""}, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_package_travels_with_its_data_and_its_imports_and_nothing_else(tmp_path, monkeypatch):
    wanted = {"mazes/easy.py": b"import maze_tools", "mazes/maps/1.txt": b"#", "maze_tools.py": b"import numpy"}
    unpack(wanted | {"notes.py": b"", "mazes/.env": b""}, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("mazes.easy")
    assert user_modules(["mazes.easy:Maze-v0", "CartPole-v1", "gymnasium.envs:CartPole-v1"]) == wanted
