import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from stro.studies.report.curves import mean_margin
from stro.studies.report.statistics import (
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
    stratified_bootstrap,
)

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=4).map(lambda values: np.array(values, float))


@given(st.lists(SCORES, min_size=1, max_size=4))
def test_iqm_is_the_trimmed_mean_of_strata_repeated_to_equal_size(strata):
    repeated = np.concatenate([np.repeat(each, 12 // len(each)) for each in strata])
    assert interquartile_mean(strata) == pytest.approx(stats.trim_mean(repeated, 0.25))


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=3))
def test_probability_of_improvement_counts_pairs(pairs):
    expected = np.mean([np.mean([(a > b) + (a == b) / 2 for a in x for b in y]) for x, y in pairs])
    assert probability_of_improvement([side for pair in pairs for side in pair]) == pytest.approx(expected)


def test_profile_weights_environments_equally():
    strata = [np.array([0.2, 0.4, 0.6, 0.8]), np.array([0.5])]
    assert performance_profile(strata, np.array([0, 0.45, 0.5, 1])).tolist() == [1, 0.75, 0.25, 0]


def test_bootstrap_stays_within_strata_and_needs_two_seeds():
    assert stratified_bootstrap(interquartile_mean, [np.zeros(3), np.ones(5)]) == pytest.approx((0.5, 0.5, 0.5))
    assert stratified_bootstrap(interquartile_mean, [np.arange(3.0), np.ones(1)])[1:] == (None, None)


def test_bootstrap_has_the_width_that_theory_gives_and_repeats():
    strata = list(np.random.default_rng(0).normal(size=(2, 200)))
    _, low, high = first = stratified_bootstrap(probability_of_improvement, strata)
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(401 / (12 * 200 * 200)), rel=0.1)
    assert stratified_bootstrap(probability_of_improvement, strata) == first


def test_margin_is_students():
    values = np.array([1.0, 4.0, 2.5])
    assert values.mean() + mean_margin(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval().high)
