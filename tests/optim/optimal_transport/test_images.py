import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from stro.optim import Status, transport, transport_images


def grid_cost(shape):
    pixels = np.indices(shape).reshape(2, -1).T
    return cdist(pixels, pixels, "sqeuclidean")


@given(st.integers(0, 10_000), st.integers(1, 13), st.integers(1, 13), st.sampled_from([0.0, 0.7]))
def test_the_certificate_holds_on_every_arc(seed, height, width, empty):
    rng = np.random.default_rng(seed)
    images = rng.random((2, height, width)) * (rng.random((2, height, width)) >= empty)
    images[:, 0, 0] += 0.1
    (u, v), cost = (image.ravel() / image.sum() for image in images), grid_cost((height, width))
    result = transport_images(*images)
    plan, (p, q) = result.x.toarray(), np.split(result.dual, 2)
    assert result.converged
    assert plan.min() >= 0
    np.testing.assert_allclose([plan.sum(axis=1), plan.sum(axis=0)], [u, v], rtol=0, atol=1e-13)
    assert (cost - p[:, None] - q).min() >= -1e-11
    assert [np.vdot(cost, plan), u @ p + v @ q] == pytest.approx([result.objective] * 2, rel=1e-9)


@pytest.mark.parametrize("shift", [(0, 0), (3, 5)])
def test_a_shift_costs_its_squared_length(shift):
    image = np.pad(np.random.default_rng(0).integers(0, 256, (14, 17), dtype=np.uint8), (0, 6))
    result = transport_images(image, np.roll(image, shift, axis=(0, 1)))
    assert result.converged
    assert result.objective == pytest.approx(np.dot(shift, shift), rel=1e-9)


def test_nearly_equal_images_converge():
    image, change = np.random.default_rng(3).integers(0, 3, (2, 15, 13))
    other = image + 1e-6 * change
    result = transport_images(image, other)
    reference = transport(image.ravel() / image.sum(), other.ravel() / other.sum(), grid_cost(image.shape))
    assert result.converged
    assert result.objective == pytest.approx(reference.objective, rel=1e-7)


def test_a_large_pair_needs_far_less_memory_than_its_cost_matrix():
    tracemalloc.start()
    result = transport_images(*np.random.default_rng(1).random((2, 64, 64)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged
    assert peak < 8 * 64**4 / 5


def test_a_run_cut_short_is_no_success():
    result = transport_images(*np.random.default_rng(2).random((2, 16, 16)), max_iter=3)
    assert (result.status, result.iterations) == (Status.ITERATION_LIMIT, 3)


@pytest.mark.parametrize(("side", "optimum"), [(8, 0.643325556641), (16, 1.768372080078), (32, 6.270162333984)])
def test_dotmark(test_data, side, optimum):
    images = [np.loadtxt(test_data / "dotmark" / f"data32_{number}.csv", delimiter=",") for number in (1001, 1002)]
    a, b = (image.reshape(side, 32 // side, side, -1).sum(axis=(1, 3)) / image.sum() for image in images)
    for result in transport_images(a, b), transport(a.ravel(), b.ravel(), grid_cost(a.shape)):
        assert result.converged
        assert result.objective == pytest.approx(optimum, rel=1e-9)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (np.ones((2, 3)), np.ones((3, 2)), "same shape"),
        (np.ones((2, 2, 3)), np.ones((2, 2, 3)), "source must be a 2-D array"),
        (np.ones((2, 2)), np.zeros((2, 2)), "target has no mass"),
        (*np.broadcast_to(1.0, (2, 10**5, 10**5)), "above the limit"),
    ],
)
def test_bad_input_is_refused_with_the_cause(source, target, cause):
    with pytest.raises(ValueError, match=cause):
        transport_images(source, target)
