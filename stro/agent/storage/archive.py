"""A tree of plain data and arrays in a zip file. Reading one runs no code.

`tree.json` holds the format number and the tree. Each array is a member of raw bytes, described in the tree.
"""

import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import torch

from stro.agent.storage.migrations import FORMAT, upgraded
from stro.errors import InputError
from stro.files import replacing

MAX_UNPACKED = 2 * 2**30
MAX_TREE = 64 * 2**20
PIECES, PIECE_NAME = "replay", r"\d+-\d+-[0-9a-f]{8}"

Source = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase


@dataclass(frozen=True)
class Piece:
    """Bytes that never change under their name. They go in a file of their own beside the archive, written once."""

    name: str
    read: Callable[[], bytes]
    place: Path | None = None


def _piece_file(archive: Any, name: str) -> Path:
    if not re.fullmatch(PIECE_NAME, name):
        raise ValueError(f"{name!r:.40} is not the name of a piece")
    return Path(archive).with_name(PIECES) / name


def _encode(value: Any, arrays: list[Any]) -> Any:
    if isinstance(value, Piece):
        arrays.append(value)
        return {"piece": value.name}
    if isinstance(value, torch.Tensor):
        channels_last = value.dim() == 4 and not value.is_contiguous()
        return {"tensor": _encode(value.detach().cpu().numpy(), arrays), "channels_last": channels_last}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            raise TypeError(f"cannot store an array of {value.dtype}")
        arrays.append(np.asarray(value))
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: len(arrays) - 1, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"cannot store a {type(value).__name__}")


def _decode(node: Any, archive: zipfile.ZipFile, unread: set[str], device: torch.device | str) -> Any:
    def decode(child: Any) -> Any:
        return _decode(child, archive, unread, device)

    match node:
        case list():
            return [decode(item) for item in node]
        case {"dict": pairs}:
            return {decode(key): decode(item) for key, item in pairs}
        case {"tuple": items}:
            return tuple(decode(items))
        case {"tensor": array, "channels_last": channels_last}:
            layout = torch.channels_last if channels_last else torch.contiguous_format
            return torch.from_numpy(decode(array)).to(device, copy=True, memory_format=layout)
        case {"array": index} | {"scalar": index}:
            unread.remove(name := f"arrays/{index}")  # read twice, a small file could fill the memory
            array = np.frombuffer(archive.read(name), node["dtype"]).reshape(node["shape"]).copy()
            return array if "array" in node else array[()]
        case {"piece": name}:
            file = _piece_file(archive.filename, name)
            return Piece(name, partial(_read_piece, file), file)
        case dict():
            raise KeyError(f"unknown entry {node!s:.40}")
    return node


def _read_piece(file: Path) -> bytes:
    if not file.is_file():
        raise InputError(f"{file} is missing, and the checkpoint needs it. Restore it.")
    return file.read_bytes()


def write_archive(target: Source, kind: str, tree: dict[str, Any]) -> None:
    """A path is replaced atomically. A tree with pieces needs one."""
    parts: list[Any] = []
    text = json.dumps({"format": FORMAT, "kind": kind, "tree": _encode(tree, parts)})
    pieces = {_piece_file(target, part.name): part for part in parts if isinstance(part, Piece)}
    for file, piece in pieces.items():
        if not file.exists():
            with replacing(file) as part_file:
                part_file.write(piece.read())
    opening: Any = replacing(Path(target)) if isinstance(target, str | os.PathLike) else nullcontext(target)
    with opening as opened, zipfile.ZipFile(opened, "w") as archive:
        # ZipInfo's fixed date makes equal models equal files.
        archive.writestr(zipfile.ZipInfo("tree.json"), text)
        for index, array in enumerate(parts):
            if not isinstance(array, Piece):
                archive.writestr(zipfile.ZipInfo(f"arrays/{index}"), array.tobytes())
    for folder in {file.parent for file in pieces}:
        for file in set(folder.iterdir()) - pieces.keys():
            if re.fullmatch(rf"{PIECE_NAME}|\.{PIECE_NAME}\.\d+\.partial", file.name):
                file.unlink()


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Report a failure to make sense of a file's content as damage to that file."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except KeyError as error:
        raise InputError(f"{source} is damaged: it lacks {error}.") from error
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"{source} is damaged: {' '.join(str(error).split()):.300}") from error


def read_archive(source: Source, kind: str, device: torch.device | str = "cpu") -> dict[str, Any]:
    # A checkpoint holds rollouts, which only the machine's memory limits.
    limit = MAX_UNPACKED if kind == "model" else psutil.virtual_memory().total
    with blaming(source), zipfile.ZipFile(source) as archive:
        names = set(archive.namelist())
        if "tree.json" not in names:
            hint = " It is SB3's: open it with the class that saved it." if "policy.pth" in names else ""
            raise InputError(f"{source} is not a stro {kind} file.{hint}")
        size = sum(member.file_size for member in archive.infolist())
        if size > limit or archive.getinfo("tree.json").file_size > MAX_TREE:
            raise InputError(
                f"{source} unpacks to {math.ceil(size / 2**20)} MiB. "
                f"The limit is {limit // 2**20} MiB, with {MAX_TREE // 2**20} MiB for its index."
            )
        document = json.loads(archive.read("tree.json"))
        if document["format"] > FORMAT:
            raise InputError(
                f"{source} has format {document['format']}, and this stro reads up to {FORMAT}. Upgrade stro."
            )
        if document["kind"] != kind:
            raise InputError(f"{source} is a {document['kind']} file, not a {kind} file.")
        return upgraded(_decode(document["tree"], archive, names, device), kind, document["format"])
