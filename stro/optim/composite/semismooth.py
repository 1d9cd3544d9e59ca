"""The "newton" method: the regularised semi-smooth Newton driver, with ψ as its merit function."""

from collections.abc import Iterator
from functools import cached_property

from stro.optim.composite.local_model import RULE, LocalModel
from stro.optim.composite.problem import Point, Problem
from stro.optim.newton import SemiSmoothNewton
from stro.optim.result import Array

SUFFICIENT_DECREASE = 1e-4


class Iterate:
    """A point as the driver sees it. A rejected step reuses its Hessian."""

    def __init__(self, problem: Problem, z: Array) -> None:
        self.problem, self.z = problem, z
        self.point = problem.at(z)
        self.residual = self.point.subgradient

    @cached_property
    def model(self) -> LocalModel:
        return LocalModel(self.problem, self.point)

    def direction(self, shift: float) -> Array:
        return self.model.expand(self.model.newton_step(shift))

    def search(self, trial: "Iterate") -> "Iterate":
        """Judge by ψ: a test on the residual needs a convex f, and can lead to a maximum without one."""
        promised = max(0.0, -float(self.residual @ (trial.z - self.z)))
        return trial if trial.point.improves_on(self.point, SUFFICIENT_DECREASE * promised) else self


def newton(problem: Problem, x: Array) -> Iterator[Point]:
    driver = SemiSmoothNewton(lambda z: Iterate(problem, z), Iterate.direction, x, RULE, Iterate.search)
    while True:
        yield driver.point.point
        driver.step()
