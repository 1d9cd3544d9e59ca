import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm

from stro.optim.proximal import project_nonnegative, project_psd, soft_threshold

seeds = st.integers(0, 2**32 - 1)


@given(st.floats(-3, 3), st.floats(0, 2))
def test_soft_threshold_minimises_its_objective(u, threshold):
    grid = np.linspace(-3, 3, 6001)
    best = grid[np.argmin(threshold * np.abs(grid) + (grid - u) ** 2 / 2)]
    assert abs(soft_threshold(np.array([u]), threshold)[0] - best) <= 1e-3


def test_soft_threshold_takes_tensors_and_gives_exact_zeros():
    result = soft_threshold(torch.tensor([-2.0, 0.3, 0.3]), torch.tensor([0.5, 0.5, 0.0]))
    assert torch.equal(result, torch.tensor([-1.5, 0.0, 0.3]))


def test_project_nonnegative():
    assert project_nonnegative(np.array([-1.0, 0.0, 2.0])).tolist() == [0, 0, 2]


@given(seeds, st.integers(1, 6), st.sampled_from([-20, 0, 20]))
def test_project_psd_is_the_mean_of_a_matrix_and_its_absolute_value(seed, n, shift):
    stack = np.random.default_rng(seed).standard_normal((3, n, n))
    stack = stack + stack.swapaxes(1, 2) + shift * np.eye(n)
    expected = [(z + sqrtm(z @ z).real) / 2 for z in stack]
    np.testing.assert_allclose(project_psd(stack).matrix, expected, atol=1e-7)
    np.testing.assert_allclose(project_psd(stack[0]).matrix, expected[0], atol=1e-7)
