import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from stro.optim import ExtraStep, lasso


def regression_data(dtype=torch.float32):
    torch.manual_seed(0)
    inputs = torch.randn(512, 10, dtype=dtype)
    return inputs, torch.tanh(2 * inputs[:, :1]) - inputs[:, 1:2] / 2 + 3


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(10, 32), activation(), nn.Linear(32, 1))


def sparsify_weights(model, weight, **options):
    groups = [{"params": [model[0].weight, model[2].weight]}, {"params": [model[0].bias, model[2].bias], "weight": 0}]
    return ExtraStep(groups, weight, **options)


def train(model, optimizer, inputs, targets, steps, batch_size=512, scale=1.0):
    for step in range(steps):
        rows = (torch.arange(batch_size) + step * batch_size) % len(inputs)

        def closure(rows=rows):
            loss = scale * (model(inputs[rows]) - targets[rows]).square().mean() / 2
            loss.backward()
            return loss

        optimizer.step(closure)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("lbfgs", ["coordinate", "full"])
def test_full_batches_solve_the_lasso(lbfgs):
    inputs, targets = regression_data(torch.float64)
    model = nn.Linear(10, 1, bias=False, dtype=torch.float64)
    train(model, ExtraStep(model.parameters(), 0.1, lbfgs=lbfgs), inputs, targets, 300)
    np.testing.assert_allclose(flat(model), lasso(inputs, targets[:, 0], 0.1).x, rtol=1e-6)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_defaults_fit_and_sparsify_a_network_from_batches(activation, scale):
    inputs, targets = regression_data()
    model = network(activation)
    train(model, sparsify_weights(model, 5e-3 * scale), inputs, targets, 400, batch_size=64, scale=scale)
    assert (model(inputs) - targets).square().mean() < 0.1 * targets.var()
    assert (model[0].weight == 0).float().mean() > 0.8


def test_an_unpenalised_bias_survives_a_huge_weight():
    inputs, targets = regression_data()
    model = network()
    train(model, sparsify_weights(model, 100.0), inputs, targets, 30)
    assert not model[0].weight.any()
    assert model[2].bias.item() == pytest.approx(targets.mean().item(), rel=1e-4)


def test_a_saved_state_resumes_exactly():
    inputs, targets = regression_data()
    model = network()
    optimizer = sparsify_weights(model, 1e-2)
    train(model, optimizer, inputs, targets, 20)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = sparsify_weights(twin, 0.0)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, optimizer, inputs, targets, 10)
    train(twin, resumed, inputs, targets, 10)
    assert torch.equal(flat(model), flat(twin))


def test_frozen_parameters_stay_and_can_join_later():
    inputs, targets = regression_data()
    model = network()
    optimizer, before = ExtraStep(model.parameters(), 1e-2), model[0].weight.clone()
    model[0].requires_grad_(False)
    train(model, optimizer, inputs, targets, 5)
    assert torch.equal(model[0].weight, before)
    model[0].requires_grad_(True)
    train(model, optimizer, inputs, targets, 5)
    assert not torch.equal(model[0].weight, before)


def test_both_calls_of_the_closure_share_their_random_numbers():
    parameter, draws = nn.Parameter(torch.ones(3)), []

    def closure():
        draws.append(torch.rand(()).item())
        loss = (parameter - draws[-1]).square().sum()
        loss.backward()
        return loss

    optimizer = ExtraStep([parameter])
    for _ in range(3):
        optimizer.step(closure)
    assert draws[-4] == draws[-3] != draws[-2] == draws[-1]


def test_an_interrupted_step_leaves_the_parameters_alone():
    parameter = nn.Parameter(torch.ones(3))

    def closure():
        if (parameter != 1).any():
            raise KeyboardInterrupt
        loss = parameter.square().sum()
        loss.backward()
        return loss

    with pytest.raises(KeyboardInterrupt):
        ExtraStep([parameter]).step(closure)
    assert parameter.tolist() == [1, 1, 1]


def test_misuse_is_named():
    parameter, batches = nn.Parameter(torch.ones(3)), iter(range(9))

    def closure_of(loss_function):
        def closure():
            loss = loss_function()
            loss.backward()
            return loss

        return closure

    with pytest.raises(TypeError, match="needs a closure"):
        ExtraStep([parameter]).step()
    with pytest.raises(ValueError, match="must call backward"):
        ExtraStep([parameter]).step(parameter.sum)
    with pytest.raises(ValueError, match="choose the batch outside"):
        ExtraStep([parameter]).step(closure_of(lambda: parameter.sum() * next(batches)))
    with pytest.raises(ValueError, match="NaN"):
        ExtraStep([parameter]).step(closure_of(lambda: parameter.sum() * torch.nan))
    with pytest.raises(ValueError, match="weight must be"):
        ExtraStep([parameter], -1.0)
    with pytest.raises(ValueError, match="differ only in weight"):
        ExtraStep([{"params": [parameter]}, {"params": [nn.Parameter(torch.ones(1))], "lr": 0.1}])
