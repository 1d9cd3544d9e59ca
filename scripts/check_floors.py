"""Run the tests on the lowest versions that pyproject.toml allows, in a throw-away virtual environment.

    python scripts/check_floors.py [--keep torch] [--venv DIR] [-- PYTEST ARGUMENTS]

Each requirement of stro and of the extras that the tests use is pinned to its floor. The test tools, and whatever the
pinned packages depend on, are left to pip. Run it with the oldest Python that stro supports.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINTERS = {"import-linter", "mypy", "ruff"}


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def floor_of(requirement: str) -> str:
    if not (floor := re.search(r">=\s*([\w.]+)", requirement)):
        sys.exit(f"{requirement} has no floor in pyproject.toml. Give it one with >=.")
    return f"{name_of(requirement)}=={floor[1]}"


def requirements(keep: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras, needed, tools = project["optional-dependencies"], list(project["dependencies"]), []
    for requirement in extras["dev"]:
        if name_of(requirement) == project["name"]:
            needed += [each for extra in re.findall(r"[\w-]+", requirement)[1:] for each in extras[extra]]
        elif name_of(requirement) not in LINTERS:
            tools.append(requirement)
    if unknown := set(keep) - set(map(name_of, needed)):
        sys.exit(f"--keep {min(unknown)}: stro does not require it.")
    usual = {name_of(line): line for line in (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()}
    return [usual[name_of(each)] if name_of(each) in keep else floor_of(each) for each in needed] + tools


def check(folder: Path, keep: list[str], pytest_arguments: list[str]) -> int:
    wanted = requirements(keep)
    print("Installing", *wanted, flush=True)
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    # Installing stro beside the pins also shows floors that contradict each other.
    if subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", ROOT, *wanted]).returncode:
        sys.exit("The floors cannot be installed together. Raise the one that pip names.")
    status = subprocess.run([python, "-m", "pytest", *pytest_arguments], cwd=ROOT).returncode
    if keep:
        print("Not tested at its floor:", *keep)
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--keep", action="append", default=[], type=name_of, metavar="NAME", help="use its version in constraints.txt"
    )
    parser.add_argument("--venv", type=Path, metavar="DIR", help="build the environment here, and leave it for reuse")
    parser.add_argument("pytest_arguments", nargs="*", help="default: the whole suite")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check((options.venv or Path(scratch)).resolve(), options.keep, options.pytest_arguments))


if __name__ == "__main__":
    main()
