import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as d

from stro.trust_region.families import Bernoulli, Categorical, Gaussian, Mixed

FAMILIES = {
    "gaussian": (Gaussian(3), lambda out: [d.Normal(out[:, i], out[:, 3 + i].exp()) for i in range(3)]),
    "categorical": (
        Categorical([2, 3]),
        lambda out: [d.Categorical(logits=out[:, i]) for i in (slice(2), slice(2, 5))],
    ),
    "bernoulli": (Bernoulli(3), lambda out: [d.Bernoulli(logits=out[:, i]) for i in range(3)]),
    "mixed": (Mixed(1, [3]), lambda out: [d.Normal(out[:, 0], out[:, 4].exp()), d.Categorical(logits=out[:, 1:4])]),
}
each_family = pytest.mark.parametrize(("family", "components"), FAMILIES.values(), ids=FAMILIES)


@each_family
@given(seed=st.integers(0, 1000))
def test_figures_are_sums_over_torchs_components(family, components, seed):
    torch.manual_seed(seed)
    old, new = torch.randn(2, 5, family.width, dtype=torch.float64)
    actions = torch.stack([part.sample().double() for part in components(old)], 1)
    kl = sum(map(d.kl_divergence, components(old), components(new)))
    log_prob = sum(part.log_prob(actions[:, i]) for i, part in enumerate(components(new)))
    torch.testing.assert_close(family.kl(old, new), kl)
    torch.testing.assert_close(family.log_prob(new, actions), log_prob)
    torch.testing.assert_close(family.entropy(new), sum(part.entropy() for part in components(new)))


@each_family
def test_fisher_root_squares_to_the_hessian_of_the_kl(family, components):
    outputs = torch.randn(1, family.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    hessian = torch.autograd.functional.hessian(lambda new: family.kl(outputs, new[None]).sum(), outputs[0])
    root = family.fisher_root(outputs.expand(family.width, -1), torch.eye(family.width, dtype=torch.float64))
    torch.testing.assert_close(root.T @ root, hessian)


@each_family
def test_samples_follow_the_distribution(family, components):
    outputs = torch.randn(1, family.width, generator=torch.Generator().manual_seed(0)).expand(40_000, -1)
    actions = family.sample(outputs.numpy(), family.draw_noise(np.random.default_rng(0), (len(outputs),)))
    surprise = -family.log_prob(outputs, torch.tensor(actions, dtype=torch.float32)).mean()
    assert surprise == pytest.approx(family.entropy(outputs[:1]).item(), abs=0.03)


@pytest.mark.parametrize("family", [Bernoulli(2), Categorical([2])])
def test_kl_stays_finite_where_probabilities_round_to_zero(family):
    assert 0 <= family.kl(torch.tensor([[15.0, -200.0]]), torch.tensor([[18.0, -300.0]])) < 1e-3
