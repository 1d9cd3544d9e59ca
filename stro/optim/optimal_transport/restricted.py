"""One proximal step of the transport problem on a given set of arcs, by semi-smooth Newton on its dual."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy import sparse
from scipy.sparse.linalg import cg, splu

from stro.optim.newton import NewtonRule, SemiSmoothNewton
from stro.optim.optimal_transport.plan import SLACK, Plan
from stro.optim.proximal import project_nonnegative
from stro.optim.result import Array

# The line search is nearly exact and settles many arcs at once, so even a much shortened step is a good one.
RULE = NewtonRule(initial=0.01, long_step=0.003, smallest=1e-8, largest=10.0)


class _Point(NamedTuple):
    z: Array  # √mass·e
    residual: Array  # (AX − mass)/√mass
    level: Array  # h, on every arc
    active: np.ndarray  # the arcs where h > 0


class Outcome(NamedTuple):
    plan: Plan
    change: Array  # e
    steps: int
    multiplier: float  # the last λ, a good start for the next proximal step


class ProximalStep:
    """Minimise ⟨C, X⟩ + Σ (X − X₀)²/(2σw) over plans X on the arcs of X₀, with w_ij = u_i·v_j/(u_i + v_j).

    For a change e/σ in the potentials p and q, the minimiser over X ≥ 0 is

        X = w·max(h, 0),   h_ij = X₀_ij/w_ij − σ(C_ij − p_i − q_j) + e_i + e_j

    and e must make X's marginals right. Their error is the gradient of a convex piecewise quadratic, whose Hessian
    is, but for signs, the Laplacian of the arcs with h > 0. Nodes are numbered sources first, then targets.
    """

    def __init__(self, centre: Plan, penalties: Array, u: Array, v: Array) -> None:
        """`penalties` is σ(C − p − q) on the arcs of `centre`."""
        self.centre, self.mass = centre, np.concatenate([u, v])
        self.tails, self.heads = centre.rows, centre.columns + len(u)
        self.root = np.sqrt(np.where(self.mass > 0, self.mass, 1.0))
        self.weights = 1 / (1 / u[centre.rows] + 1 / v[centre.columns])
        self.base = centre.flow / self.weights - penalties
        self._cg_failed = False

    def solve(self, accuracy: float, max_steps: int, multiplier: float) -> Outcome:
        """Iterate from λ = multiplier, until the residual is `accuracy` times the distance of X from X₀."""
        rule = replace(RULE, initial=multiplier)
        newton = SemiSmoothNewton(self._evaluate, self._direction, np.zeros(len(self.mass)), rule, self._search)
        steps = 0
        while True:
            newton.step()
            steps += 1
            flow = self.weights * project_nonnegative(newton.point.level)
            distance = np.sqrt((flow - self.centre.flow) ** 2 @ (1 / self.weights))
            residual = newton.point.residual
            exact = (abs(residual) <= SLACK / 30 * self.root).all()
            if steps == max_steps or exact or norm(residual) <= accuracy * distance:
                return Outcome(self.centre._replace(flow=flow), newton.point.z / self.root, steps, newton.multiplier)

    def _marginals(self, arcs: np.ndarray, flow: Array) -> np.ndarray:
        return np.bincount(self.tails[arcs], flow, len(self.mass)) + np.bincount(self.heads[arcs], flow, len(self.mass))

    def _evaluate(self, z: Array) -> _Point:
        e = z / self.root
        level = self.base + e[self.tails] + e[self.heads]
        active = np.flatnonzero(level > 0)
        excess = self._marginals(active, self.weights[active] * level[active]) - self.mass
        return _Point(z, excess / self.root, level, active)

    def _direction(self, point: _Point, mu: float) -> Array:
        tails, heads, nodes = self.tails[point.active], self.heads[point.active], np.arange(len(self.mass))
        weights = self.weights[point.active]
        coupling = weights / (self.root[tails] * self.root[heads])
        # A light node counts for little in |F|, and so in μ. Its own error keeps its step within bounds.
        own = 1e-3 * np.minimum(abs(point.residual) / self.root, 1.0)
        diagonal = (1 + 1e-12) * self._marginals(point.active, weights) / self.root**2 + mu + own
        at = np.concatenate([tails, heads, nodes]), np.concatenate([heads, tails, nodes])
        matrix = sparse.csc_array((np.concatenate([coupling, coupling, diagonal]), at))
        # A graph with many cycles may fill in when it is factorised, but the worst are well conditioned.
        if len(tails) > 2 * len(nodes) and not self._cg_failed:
            d, self._cg_failed = cg(matrix, -point.residual, rtol=1e-3, maxiter=60, M=sparse.diags_array(1 / diagonal))
            if not self._cg_failed:
                return d
        # On a graph that is nearly a forest, supernodes cost more than they save.
        options = {"SymmetricMode": True}
        factor = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, relax=1, panel_size=1, options=options)
        return factor.solve(-point.residual)

    def _search(self, point: _Point, trial: _Point) -> _Point:
        """Go about as far as the convex function falls, by Newton's method on its slope."""
        d = trial.z - point.z
        first_slope, slope = point.residual @ d, trial.residual @ d
        # Rounding in the heavy nodes' sums must not hold the light ones back.
        if slope <= 0.1 * abs(first_slope) + 1e-15 * (self.root @ abs(d)):
            return trial
        arcs = np.flatnonzero((point.level > 0) | (trial.level > 0))
        level, e = point.level[arcs], d / self.root
        rate = e[self.tails[arcs]] + e[self.heads[arcs]]
        weighted, length = self.weights[arcs] * rate, 1.0
        for _ in range(20):
            curvature = (weighted * rate) @ (level + length * rate > 0)
            length = min(length - slope / curvature, 1.0) if curvature * length > slope else length / 2
            slope = first_slope + weighted @ (project_nonnegative(level + length * rate) - project_nonnegative(level))
            if abs(slope) <= 0.05 * abs(first_slope):
                break
        return self._evaluate(point.z + length * d)
