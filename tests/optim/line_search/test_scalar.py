import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stro.optim.line_search import SearchResult, SearchStatus, StepMemory, search


def parabola(t):
    return (t - 1) ** 2, 2 * (t - 1)


def quartic(t):
    return (t - 1) ** 4, 4 * (t - 1) ** 3


def hump(t):
    return -t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2


def run(function, initial_step, **options):
    value, slope = function(0.0)
    options = {"value": value, "slope": slope, "value_sd": 0.0, "slope_sd": 0.0} | options
    return search(function, initial_step=initial_step, **options)


@pytest.mark.parametrize("function", [parabola, quartic, hump])
@given(exponent=st.floats(-1.5, 1.5))
def test_noiseless_steps_meet_the_strong_wolfe_conditions(function, exponent):
    result = run(function, 10**exponent)
    value, slope = function(0.0)
    assert result.status is SearchStatus.WOLFE
    assert (result.value, result.slope) == function(result.step)
    assert result.value <= value + 0.05 * result.step * slope
    assert abs(result.slope) <= 0.5 * abs(slope)


def test_a_good_first_step_costs_one_evaluation():
    assert run(parabola, 0.9, value_sd=0.1, slope_sd=0.1).trials == (0.9,)


def test_interpolation_finds_a_parabolas_minimum_from_far_away():
    assert run(parabola, 1e6).trials == (1e6, pytest.approx(1.0))


def test_extrapolation_doubles_and_stops_after_seven_evaluations():
    result = run(lambda t: (-t, -1.0), 1.0)
    assert result.trials == (1, 2, 4, 8, 16, 32, 64)
    assert (result.step, result.status) == (64, SearchStatus.EXHAUSTED)


@pytest.mark.parametrize(("initial_step", "trials"), [(5.0, (0.3,)), (0.1, (0.1, 0.2, 0.3))])
def test_a_function_still_falling_at_the_bound_stops_there(initial_step, trials):
    result = run(parabola, initial_step, max_step=0.3)
    assert (result.step, result.status, result.trials) == (0.3, SearchStatus.BOUNDARY, trials)


def test_a_minimum_inside_the_bound_is_found():
    assert run(parabola, 9.0, max_step=3.0).step == pytest.approx(1.0)


def test_a_direction_that_turns_out_uphill_gets_a_tiny_step():
    result = run(lambda t: (5 * t, 5.0), 1.0, slope=-1.0, value_sd=0.1, slope_sd=3.0)
    assert (result.step, result.status) == (0.01, SearchStatus.UPHILL)


@pytest.mark.parametrize("function", [parabola, quartic, lambda t: (abs(t - 1), math.copysign(1, t - 1))])
@pytest.mark.parametrize("slope_sd", [0.0, 0.3, 2.0])
def test_a_wild_initial_step_never_ends_far_uphill(function, slope_sd):
    assert all(run(function, 10.0**k, value_sd=0.1, slope_sd=slope_sd).value < 2 for k in range(30))


def test_a_flat_lowest_point_ends_the_search():
    result = run(lambda t: (math.expm1(-t), -math.exp(-t)), 100.0)
    assert (result.trials, result.status) == ((100.0,), SearchStatus.STATIONARY)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e300])
def test_non_finite_evaluations_shrink_the_step(bad):
    result = run(lambda t: parabola(t) if t < 2 else (bad, bad), 100.0)
    assert result.trials == pytest.approx((100, 10, 1))


def test_overflow_while_extrapolating_keeps_what_was_learned():
    result = run(lambda t: (-t, -1.0) if t < 3 else (math.nan, math.nan), 1.0)
    assert 2 < result.step < 3


def test_a_search_that_only_finds_worse_points_stays_put_and_starts_shorter_next_time():
    result = run(quartic, 1e9)
    assert (result.step, result.value, result.status) == (0.0, 1.0, SearchStatus.FAILED)
    assert StepMemory(1e9, 1e9).after(result).initial_step < min(result.trials)


@given(st.integers(0, 2**32 - 1))
@settings(max_examples=300)
def test_any_observations_give_an_evaluated_step_within_the_bound(seed):
    rng = np.random.default_rng(seed)
    value_sd, slope_sd = 10 ** rng.uniform(-12, 12, 2) * (rng.random(2) < 0.8)
    scale, initial_step = 10 ** rng.uniform(-6, 6, 2)
    max_step = initial_step * 10 ** rng.uniform(-1, 2)
    result = run(
        lambda t: scale * rng.normal(size=2) if rng.random() < 0.9 else (math.nan, 0.0),
        initial_step,
        value=0.0,
        slope=-1.0,
        value_sd=value_sd,
        slope_sd=slope_sd,
        max_step=max_step,
    )
    assert result.evaluations <= 7
    assert all(0 < step <= max_step for step in result.trials)
    assert result.step in ((0.0,) if result.status is SearchStatus.FAILED else result.trials)


def test_the_search_does_not_depend_on_units():
    def trials(stretch, gain):
        rng = np.random.default_rng(0)

        def noisy(step):
            value, slope = quartic(step / stretch) + rng.normal(0, 0.05, 2)
            return gain * value, gain * slope / stretch

        return run(noisy, 4 * stretch, value_sd=0.05 * gain, slope_sd=0.05 * gain / stretch).trials

    assert len(trials(1, 1)) > 1
    assert trials(1e-5, 1e7) == pytest.approx([1e-5 * step for step in trials(1, 1)])


@pytest.mark.parametrize(("step", "expected"), [(2.0, (2.6, 1.05)), (0.001, (0.95005, 0.95005))])
def test_memory_grows_the_step_unless_it_strays_from_the_average(step, expected):
    memory = StepMemory(1.0, 1.0).after(SearchResult(step, 0.0, 0.0, SearchStatus.WOLFE, (step,)))
    assert (memory.initial_step, memory.average) == pytest.approx(expected)


def test_a_long_memory_is_not_thrown_by_one_search():
    memory = StepMemory(1.0, 1.0, searches=5000).after(SearchResult(64.0, 0.0, 0.0, SearchStatus.WOLFE, (64.0,)))
    assert 1 < memory.initial_step < 1.1


@pytest.mark.parametrize("bad", [{"slope": 0.0}, {"value": math.nan}, {"slope_sd": -1.0}, {"max_step": 0.0}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        run(parabola, 1.0, **bad)
