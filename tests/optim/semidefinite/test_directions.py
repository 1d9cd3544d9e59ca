import numpy as np
import pytest

from stro.optim.semidefinite.directions import DirectSolver, iterative_direction
from stro.optim.semidefinite.problem import Problem
from stro.optim.semidefinite.scaling import Data
from stro.optim.semidefinite.splitting import split


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize(("solver", "accuracy"), [("direct", 1e-6), ("iterative", 0.1)])
def test_the_direction_solves_the_newton_system_of_finite_differences(smoothing, solver, accuracy):
    rng = np.random.default_rng(0)

    def blocks(density=1.0):
        squares = [rng.normal(size=(n, n)) * (rng.random((n, n)) < density) for n in (7, 3, 7)]
        return [*(square + square.T for square in squares), rng.normal(size=4)]

    data = Data.checked(blocks(), [blocks(density) for density in np.linspace(0.01, 1, 9) ** 2], rng.normal(size=9))
    problem = Problem(data, np.ones(data.layout.order), sweeps=20)
    z, mu = problem.layout.rows([blocks()], ["Z"]).toarray()[0], 0.05
    at = split(problem, z, 0.7, smoothing)
    if solver == "direct":
        d = DirectSolver(problem).direction(at.spectra, at.residual, mu)
    else:
        d = iterative_direction(problem, at.spectra, at.residual, mu)

    ahead, behind = (split(problem, z + h * d, 0.7, smoothing).residual for h in (1e-6, -1e-6))
    error = (ahead - behind) / 2e-6 + mu * d + at.residual
    assert np.linalg.norm(error) < accuracy * np.linalg.norm(at.residual)
