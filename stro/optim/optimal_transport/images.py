"""Transport between two images, from coarse to fine, without ever forming the matrix of costs."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, sparse

from stro.optim.newton import check_stopping_rule
from stro.optim.optimal_transport.plan import Plan, normalised
from stro.optim.optimal_transport.pricing import Cheapest, Search
from stro.optim.result import Array, Result

MAX_PIXELS = 512 * 512
MAX_SIDE = 2048


def transport_images(
    source: ArrayLike, target: ArrayLike, *, tol: float = 1e-9, max_iter: int = 5000
) -> Result[sparse.csr_array]:
    """Optimal transport between two grey images of one shape, each scaled to a total mass of 1.

    The cost is the squared distance in pixels, so `objective` is the squared Wasserstein distance. The result is
    that of `transport` on the flattened images. `iterations` and `max_iter` count steps at full resolution.
    """
    check_stopping_rule(tol, max_iter)
    shape = np.shape(source)
    if np.shape(target) != shape:
        raise ValueError(f"the images must have the same shape; got {shape} and {np.shape(target)}")
    if len(shape) == 2 and (shape[0] * shape[1] > MAX_PIXELS or max(shape) > MAX_SIDE):
        raise ValueError(f"an image of shape {shape} is above the limit of {MAX_PIXELS:,} pixels, {MAX_SIDE} a side")
    return _start(normalised(source, "source", 2)[0], normalised(target, "target", 2)[0]).solve(tol, max_iter)


class GridCosts:
    """Squared distances between the pixels of a grid, numbered row by row."""

    unit = finest = 1.0

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.height, self.width = shape
        self.y, self.x = np.indices(shape, dtype=float).reshape(2, -1)

    def of(self, rows: np.ndarray, columns: np.ndarray) -> Array:
        return (self.y[rows] - self.y[columns]) ** 2 + (self.x[rows] - self.x[columns]) ** 2

    def for_sources(self, q: Array) -> Cheapest:
        """The minimum separates by axis, which costs O(hw(h + w)). The partners are the best pixel and four more."""
        along_rows, best_x = _lower_envelope(-q.reshape(self.height, self.width))
        value, best_y = _lower_envelope(along_rows.T)
        value, best_y = value.T, best_y.T
        y = best_y.reshape(-1, 1) + np.array([0, 0, 0, -1, 1])
        x = best_x[best_y, np.arange(self.width)].reshape(-1, 1) + np.array([0, -1, 1, 0, 0])
        return Cheapest(value.ravel(), np.ravel_multi_index((y, x), (self.height, self.width), mode="clip"))

    for_targets = for_sources

    def strands_mass(self, u: Array, v: Array, p: Array, q: Array) -> bool:
        return False


def _lower_envelope(f: Array) -> tuple[Array, np.ndarray]:
    """min_j (f[r, j] + (i − j)²), and the j that attains it, for every row r and column i."""
    i = np.arange(f.shape[1])
    squares = (i[:, None] - i) ** 2.0
    best = np.array([(squares + row).argmin(axis=1) for row in np.ascontiguousarray(f)])
    return np.take_along_axis(f, best, axis=1) + (i - best) ** 2, best


def _start(a: Array, b: Array) -> Search:
    """The search between two images, started from a rough answer for the images at half the resolution."""
    u, v, costs = a.ravel(), b.ravel(), GridCosts(a.shape)
    if a.size == 1:
        return Search(u, v, costs, Plan(np.zeros(1, int), np.zeros(1, int), u), 0 * u, 0 * v, sigma=1.0)

    height, width = a.shape
    pixels = np.pad(np.arange(a.size).reshape(a.shape), ((0, height % 2), (0, width % 2)), constant_values=-1)
    children = np.stack([pixels[y::2, x::2] for y in (0, 1) for x in (0, 1)], axis=-1)
    child_u, child_v = np.append(u, 0.0)[children], np.append(v, 0.0)[children]  # the padding has no mass
    coarse = _start(child_u.sum(axis=-1), child_v.sum(axis=-1))
    for _ in range(4):  # solving it exactly would bring the start no closer
        coarse.advance()

    # Each coarse arc becomes sixteen, which share its flow in proportion to their pixels' masses.
    rows, columns, flow = coarse.plan.support()
    children, child_u, child_v = (array.reshape(-1, 4) for array in (children, child_u, child_v))
    shares = child_u[rows, :, None] * child_v[columns, None] / (coarse.u[rows] * coarse.v[columns])[:, None, None]
    fine = np.broadcast_arrays(children[rows, :, None], children[columns, None], flow[:, None, None] * shares)
    plan = Plan(*(array.ravel() for array in fine)).support()
    p = _interpolated(np.where(coarse.u > 0, coarse.p, coarse.sources.value), a.shape)
    q = _interpolated(np.where(coarse.v > 0, coarse.q, coarse.targets.value), a.shape)
    return Search(u, v, costs, plan, p, q, sigma=0.3)


def _interpolated(coarse: Array, shape: tuple[int, ...]) -> Array:
    """Potentials on the finer grid, where costs are four times as large. Past the edge they continue linearly."""
    height, width = shape
    padded = np.pad(coarse.reshape((height + 1) // 2, -1), 1, "reflect", reflect_type="odd")
    fine = ndimage.zoom(padded, 2, order=1, grid_mode=True, mode="nearest")
    return 4 * fine[2 : 2 + height, 2 : 2 + width].ravel()
