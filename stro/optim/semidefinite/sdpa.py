"""The sparse SDPA file format (.dat-s), as SDPLIB uses it."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from stro.optim.result import Array

Line = tuple[int, list[str]]  # its number in the file, and its fields
Entries = dict[tuple[int, int], float]
Number = TypeVar("Number", int, float)

_PUNCTUATION = str.maketrans(",(){}=", "      ")


class SdpProblem(NamedTuple):
    """The arguments of `sdp`. Each matrix is a list of sparse blocks, in which a diagonal block is a vector."""

    C: list[sparse.coo_array]
    constraints: list[list[sparse.coo_array]]
    b: Array


def read_sdpa(path: str | os.PathLike[str]) -> SdpProblem:
    """Read a problem for `sdp(*read_sdpa(path))`.

    The file asks to maximise ⟨F0, X⟩ subject to ⟨Fi, X⟩ = c_i. `sdp` minimises, so C = −F0, and the optimum that
    SDPLIB tabulates is minus the result's objective.
    """
    try:
        return _parse(_lines(Path(path).read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path} is not a sparse SDPA file: {error}") from None


def _lines(text: str) -> Iterator[Line]:
    for number, line in enumerate(text.splitlines(), start=1):
        fields = line.translate(_PUNCTUATION).split()
        if fields and fields[0][0] not in '"*':
            yield number, fields


def _parse(lines: Iterator[Line]) -> SdpProblem:
    (m,) = _header(lines, 1, int, "the number of constraints")
    (count,) = _header(lines, 1, int, "the number of blocks")
    if m < 1 or count < 1:
        raise ValueError(f"it declares {m} constraints and {count} blocks, and needs at least one of each")
    sizes = _header(lines, count, int, "the block sizes")
    if 0 in sizes:
        raise ValueError("a block has size 0")
    b = np.array(_header(lines, m, float, "the right-hand side"))

    entries: defaultdict[tuple[int, int], Entries] = defaultdict(dict)
    for number, fields in lines:
        try:
            matrix, block, i, j, value = _entry(fields, m, sizes)
            if entries[matrix, block].setdefault((i, j), value) != value:
                raise ValueError("an earlier line gives this entry another value")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not entries:
        raise ValueError("it ends before the first matrix entry")

    zero = [_block({}, size) for size in sizes]
    matrices = [zero.copy() for _ in range(m + 1)]
    for (matrix, block), found in entries.items():
        matrices[matrix][block] = _block(found, sizes[block])
    return SdpProblem([-block for block in matrices[0]], matrices[1:], b)


def _header(lines: Iterator[Line], count: int, kind: Callable[[str], Number], what: str) -> list[Number]:
    """`count` numbers, which may run over several lines and be followed by a label such as `= mDIM`."""
    values: list[Number] = []
    for number, fields in lines:
        numbers = list(itertools.takewhile(lambda field: field[0] in "+-.0123456789", fields))
        try:
            values += map(kind, numbers)
        except ValueError:
            numbers = []
        if not numbers or len(values) > count or not all(map(math.isfinite, values)):
            raise ValueError(f"line {number}: expected {what}, {count} in all, but found {' '.join(fields)[:60]!r}")
        if len(values) == count:
            return values
    raise ValueError(f"it ends before {what}")


def _entry(fields: list[str], m: int, sizes: list[int]) -> tuple[int, int, int, int, float]:
    """(matrix, block, i, j, value), with the block and i ≤ j counted from 0."""
    try:
        *indices, last = itertools.takewhile(lambda field: field[0] not in '"*', fields)
        (matrix, block, i, j), value = map(int, indices), float(last)
    except ValueError:
        raise ValueError(f"expected 'matrix block row column value', but found {' '.join(fields)[:60]!r}") from None
    if not math.isfinite(value):
        raise ValueError(f"the value is {value}")
    if not 0 <= matrix <= m:
        raise ValueError(f"matrix {matrix} is outside 0 to {m}")
    if not 1 <= block <= len(sizes):
        raise ValueError(f"block {block} is outside 1 to {len(sizes)}")
    size = sizes[block - 1]
    if min(i, j) < 1 or max(i, j) > abs(size):
        raise ValueError(f"entry ({i}, {j}) is outside block {block}, whose rows run from 1 to {abs(size)}")
    if size < 0 and i != j:
        raise ValueError(f"entry ({i}, {j}) is off the diagonal of the diagonal block {block}")
    return matrix, block - 1, min(i, j) - 1, max(i, j) - 1, value


def _block(upper: Entries, size: int) -> sparse.coo_array:
    both = upper | {(j, i): value for (i, j), value in upper.items()}
    rows, columns = np.array(list(both), dtype=np.int64).reshape(-1, 2).T
    values = np.array(list(both.values()), dtype=float)
    if size < 0:
        return sparse.coo_array((values, (rows,)), shape=(-size,))
    return sparse.coo_array((values, (rows, columns)), shape=(size, size))
