"""The belief about a function along a line: an integrated Wiener process, given noisy values and slopes."""

import math
from bisect import bisect_right
from itertools import pairwise
from operator import itemgetter

import numpy as np
from scipy.linalg.lapack import dgesv

OFFSET = 10.0  # the process starts this far before t = 0, so that f(0) and f'(0) are uncertain too
JITTER = 1e-14


def kernel(a: float, b: float) -> tuple[tuple[float, float], tuple[float, float]]:
    """The prior covariance of (f(a), f'(a)), by row, with (f(b), f'(b)), by column.

    cov(f(a), f(b)) = L³/3 + |a − b| L²/2 with L = min(a, b) + OFFSET; the other entries are its derivatives.
    """
    low = min(a, b) + OFFSET
    half_square = low * low / 2
    return (
        (low**3 / 3 + abs(a - b) * half_square, half_square + low * max(a - b, 0.0)),
        (half_square + low * max(b - a, 0.0), low),
    )


class Posterior:
    """The process given observations (t, value, slope) at distinct t ≥ 0, the first of them at 0.

    (f, f') is a Markov process, so the belief at the observed points, the knots, fixes the belief everywhere.
    Working from the knots keeps noiseless data exact, however close together they lie.
    """

    def __init__(self, observations: list[tuple[float, float, float]], value_var: float, slope_var: float) -> None:
        observations = sorted(observations)
        self.knots = [t for t, _, _ in observations]
        blocks = [[kernel(a, b) for b in self.knots] for a in self.knots]
        prior = [[x for block in row for x in block[i]] for row in blocks for i in (0, 1)]
        data = [x for _, value, slope in observations for x in (value, slope)]
        noise = [value_var, slope_var] * len(observations)
        gram = [row.copy() for row in prior]
        for i, row in enumerate(gram):
            row[i] += JITTER * row[i] + noise[i]
        # The covariance N (K + N)⁻¹ K equals K − K (K + N)⁻¹ K, without its cancellation.
        solved = dgesv(gram, [[*row, y] for row, y in zip(prior, data, strict=True)])[2].tolist()
        self._mean = [y - n * row[-1] for y, n, row in zip(data, noise, solved, strict=True)]
        self._covariance = [[n * x for x in row[:-1]] for n, row in zip(noise, solved, strict=True)]
        self.values: list[float] = self._mean[::2]
        self.slopes: list[float] = self._mean[1::2]

    def joint(self, t: float) -> tuple[list[float], list[list[float]]]:
        """The mean (4,) and covariance (4, 4) of (f(0), f'(0), f(t), f'(t))."""
        cell = bisect_right(self.knots, t) - 1
        d = t - self.knots[cell]
        if d == 0:
            pick = itemgetter(0, 1, 2 * cell, 2 * cell + 1)
            return list(pick(self._mean)), [list(pick(row)) for row in pick(self._covariance)]
        if cell == len(self.knots) - 1:
            rows = [[1.0, d], [0.0, 1.0]]
            value_var, cross, slope_var = d**3 / 3, d * d / 2, d
        else:  # cubic Hermite interpolation, and the covariance of the process pinned at both ends
            h = self.knots[cell + 1] - self.knots[cell]
            u = d / h
            v = 1 - u
            rows = [
                [v * v * (1 + 2 * u), h * u * v * v, u * u * (1 + 2 * v), -h * u * u * v],
                [-6 * u * v / h, v * (1 - 3 * u), 6 * u * v / h, u * (1 - 3 * v)],
            ]
            value_var, cross, slope_var = (d * v) ** 3 / 3, (d * v) ** 2 * (v - u) / 2, d * v * (1 - 3 * u * v)
        weights = np.zeros((4, len(self._mean)))
        weights[0, 0] = weights[1, 1] = 1.0
        weights[2:, 2 * cell : 2 * cell + 4] = rows
        covariance = weights @ self._covariance @ weights.T
        covariance[2:, 2:] += [[value_var, cross], [cross, slope_var]]
        return (weights @ self._mean).tolist(), covariance.tolist()

    def minima(self) -> list[float]:
        """The local minima of the mean that lie strictly between knots, in rising order."""
        found = []
        for (t0, f0, g0), (t1, f1, g1) in pairwise(zip(self.knots, self.values, self.slopes, strict=True)):
            # The mean's slope at a fraction u of the cell is g0 + 2bu + 3cu².
            secant = (f1 - f0) / (t1 - t0)
            b, c = 3 * secant - 2 * g0 - g1, g0 + g1 - 2 * secant
            discriminant = b * b - 3 * c * g0
            if discriminant <= 0 or (b <= 0 and c == 0):
                continue
            root = math.sqrt(discriminant)
            u = -g0 / (b + root) if b > 0 else (root - b) / (3 * c)  # one root, in the form that does not cancel
            if t0 < (t := t0 + u * (t1 - t0)) < t1:
                found.append(t)
        return found
