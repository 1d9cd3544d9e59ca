"""Folders as bytes, for machines that share no file system."""

import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from stro.errors import InputError
from stro.files import replacing
from stro.runs.folder import RunFolder

Files = dict[str, bytes | None]  # None stands for a file that was removed
# Beside a checkpoint: files that it needs, and that never change. A later one removes those that it does not need.
REPLAY = "replay"
MAX_MODULE_BYTES = 100 * 2**20


def _visible_files(folder: Path) -> list[Path]:
    return [
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in file.relative_to(folder).parts)
    ]


def unpack(files: Mapping[str, bytes | None], folder: Path) -> None:
    for name, data in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"The file {name!r} that came from the cluster lies outside {folder}.")
        if data is None:
            (folder / name).unlink(missing_ok=True)
        else:
            with replacing(folder / name) as file:
                file.write(data)


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_mtime_ns, status.st_size
    return None


class RunSnapshots:
    """Copies of a run that is being written, each of which can be resumed even if it is only partly unpacked.

    A run writes its config, its logs, its replay, its checkpoint, its models and then run.json. So they are read in
    the opposite order, and unpacked in that one: no file then speaks of more than the others hold.
    """

    def __init__(self, path: Path) -> None:
        self.folder, self._stamps = RunFolder(path), dict[Path, tuple[int, int] | None]()

    def _read_new(self, files: Iterable[Path]) -> dict[Path, bytes]:
        read = {}
        for file in files:
            with suppress(FileNotFoundError):
                if (stamp := _stamp(file)) != self._stamps.get(file):
                    read[file], self._stamps[file] = file.read_bytes(), stamp
        return read

    def take(self) -> Files:
        """The files that changed since the last call, then those of the replay that have gone."""
        run, replay, known = self.folder, self.folder.path / REPLAY, set(self._stamps)
        read = self._read_new([run.info_file, run.model, run.best_model])
        while True:
            read |= self._read_new([run.checkpoint])
            read |= self._read_new(pieces := _visible_files(replay))
            # A checkpoint that came meanwhile may have removed files that ours needs.
            if _stamp(run.checkpoint) == self._stamps.get(run.checkpoint):
                break
        gone = {file for file in self._stamps if file.parent == replay} - set(pieces)
        self._stamps = {file: stamp for file, stamp in self._stamps.items() if file not in gone}
        last = [run.checkpoint, run.best_model, run.model, run.info_file]
        read |= self._read_new(file for file in _visible_files(run.path) if file not in last and file.parent != replay)
        rank = {run.config_file: -1} | {file: place for place, file in enumerate(last, 1)}
        files = [*sorted(read.keys() - gone, key=lambda file: rank.get(file, 0)), *gone & known]
        return {file.relative_to(run.path).as_posix(): None if file in gone else read[file] for file in files}


def _is_installed(path: Path) -> bool:
    libraries = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
    return "site-packages" in path.parts or any(path.is_relative_to(library) for library in libraries)


def _places(name: str) -> list[Path]:
    """A top-level module's file, or a package's folders."""
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None:
        return []
    found = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [place for place in (Path(each).absolute() for each in found) if not _is_installed(place)]


def user_modules(code: Iterable[str]) -> Files:
    """Each `module:Name`'s module or whole package, and the modules beside it that this process has imported."""
    names = {name.rpartition(":")[0].partition(".")[0] for name in code} - {"", "stro"}
    roots = {place.parent for name in names for place in _places(name)}
    imported = [name for name in list(sys.modules) if "." not in name and name not in ("__main__", "stro")]
    files = {
        file.relative_to(place.parent).as_posix(): file
        for name in imported
        for place in _places(name)
        if place.parent in roots
        for file in (_visible_files(place) if place.is_dir() else [place])
    }
    if sum(file.stat().st_size for file in files.values()) > MAX_MODULE_BYTES:
        raise InputError(
            f"The files of {', '.join(sorted(names))} exceed {MAX_MODULE_BYTES // 2**20} MiB, the most that is sent "
            "to a cluster. Install them as a package on every node."
        )
    return {name: file.read_bytes() for name, file in files.items()}
