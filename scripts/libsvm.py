"""Data sets in LIBSVM's text format, and the known optima of two of them."""

from pathlib import Path

import numpy as np
from scipy import sparse

# (data set, solver, weight): objective
OPTIMA = {
    ("heart_scale", "l1_logistic", 0.01): 0.418295245360,
    ("heart_scale", "l1_logistic", 0.001): 0.360257273235,
    ("heart_scale", "lasso", 0.01): 0.252238305851,
    ("heart_scale", "lasso", 0.001): 0.233991700389,
    ("a9a", "l1_logistic", 0.01): 0.437518463337,
    ("a9a", "l1_logistic", 0.001): 0.347035069373,
    ("a9a", "lasso", 0.01): 0.262043222377,
    ("a9a", "lasso", 0.001): 0.230804673169,
}


def load_libsvm(path: Path) -> tuple[sparse.csr_array, np.ndarray]:
    """The features and labels of a file whose lines read `label index:value ...`, with indices from 1."""
    lines = [np.array(line.replace(":", " ").split(), float) for line in path.read_text().splitlines()]
    columns, values = np.concatenate([line[1:] for line in lines]).reshape(-1, 2).T
    rows = np.repeat(np.arange(len(lines), dtype=np.int32), [line.size // 2 for line in lines])
    return sparse.csr_array((values, (rows, columns.astype(np.int32) - 1))), np.array([line[0] for line in lines])
