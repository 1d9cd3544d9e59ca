import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from hypothesis import strategies as st

from stro.agent.storage.describe import build_space, describe_space
from stro.errors import InputError
from stro.simulation.spaces import SpaceAdapter

SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
COUNTED = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    SHAPES.map(spaces.MultiBinary),
    SHAPES.map(lambda shape: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, -1))),
    SHAPES.map(lambda shape: spaces.Box(-2, 2, shape, np.int8)),
)
REAL = st.builds(spaces.Box, st.just(-2), st.just(200), SHAPES | st.just(()), st.sampled_from([np.float64, np.int64]))


def nested(leaves):
    keys = st.sampled_from(["a", "b.c", "keys", "_d", ""])
    return st.recursive(
        leaves,
        lambda x: (
            st.lists(x, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(keys, x, min_size=1).map(spaces.Dict)
        ),
        max_leaves=5,
    )


@given(nested(COUNTED | REAL), nested(COUNTED) | nested(REAL))
def test_conversions_land_in_their_spaces_one_by_one_and_in_batches(observations, actions):
    adapter = SpaceAdapter(observations, actions)
    batches = batch_space(observations, 2), batch_space(adapter.action_space, 2)
    for space in batches:
        space.seed(0)
    raw, inner = (space.sample() for space in batches)
    converted = iterate(batch_space(adapter.observation_space, 2), adapter.observation(raw))
    for one, expected in zip(iterate(batches[0], raw), converted, strict=True):
        assert adapter.observation(one) in adapter.observation_space
        np.testing.assert_equal(adapter.observation(one), expected)
    for one, expected in zip(inner, adapter.action(inner), strict=True):
        assert adapter.action(one) in actions
        np.testing.assert_equal(adapter.action(one), expected)
    assert build_space(describe_space(observations)) == observations


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Text(5), spaces.Discrete(2), "no fixed size"),
        (spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))), spaces.Discrete(2), "no fixed size"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_the_reason(observations, actions, message):
    with pytest.raises(InputError, match=message):
        SpaceAdapter(observations, actions)
