"""A tree of plain data and arrays in a zip file. Reading one runs no code.

`tree.json` holds the format number and the tree. Each array is a member of raw bytes, described in the tree.
"""

import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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

Source = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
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
        case dict():
            raise KeyError(f"unknown entry {node!s:.40}")
    return node


def write_archive(target: Source, kind: str, tree: dict[str, Any]) -> None:
    """A path is replaced atomically."""
    if isinstance(target, str | os.PathLike):
        with replacing(Path(target)) as file:
            return write_archive(file, kind, tree)
    arrays: list[np.ndarray] = []
    text = json.dumps({"format": FORMAT, "kind": kind, "tree": _encode(tree, arrays)})
    with zipfile.ZipFile(target, "w") as archive:
        # ZipInfo's fixed date makes equal models equal files.
        archive.writestr(zipfile.ZipInfo("tree.json"), text)
        for index, array in enumerate(arrays):
            archive.writestr(zipfile.ZipInfo(f"arrays/{index}"), array.tobytes())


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
