import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stro.optim.line_search import moments

M = 6  # also a width and a sequence length below, so that no shape gives the batch dimension away


def raw(*shapes):
    return nn.ParameterList(torch.randn(shape) for shape in shapes)


def mlp():
    return nn.Sequential(nn.Linear(M, M), nn.Tanh(), nn.Linear(M, 3, bias=False))


def call(model, x):
    return model(x)


def tokens(x):
    return (x.abs() * 3).long() % 5


def tied(model, x):
    return functional.linear(model(tokens(x)).tanh(), model.weight)


def input_gradient(model, x):
    x.requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def after_linear(module):
    return nn.Sequential(nn.Linear(M, M), module, nn.Linear(M, 2))


def attention():
    return nn.TransformerEncoderLayer(M, 2, 8, dropout=0.1, batch_first=True)


# name: (model, forward, shape of one sample)
FAST = {
    "mlp": (mlp, call, (M,)),
    "in-place activation": (lambda: after_linear(nn.ReLU(inplace=True)), call, (M,)),
    "dropout": (lambda: after_linear(nn.Dropout()), call, (M,)),
    "sequence": (mlp, call, (M, M)),
    "time first": (mlp, lambda f, x: f(x.transpose(0, 1)).transpose(0, 1), (M, M)),
    "layer used twice": (lambda: nn.Linear(M, M), lambda f, x: f(f(x).tanh()), (M,)),
    "tied transpose": (lambda: nn.Linear(M, 4), lambda f, x: f(x).tanh() @ f.weight, (M,)),
    "raw parameters": (lambda: raw((M, 3), (1, 3), (3,), ()), lambda p, x: (x @ p[0] + p[1]) * p[2] * p[3], (M,)),
    "squared parameter": (lambda: raw((M,)), lambda p, x: p[0] * x * p[0], (M,)),
    "unused parameter": (lambda: raw((M,), (2,)), lambda p, x: x + p[0], (M,)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular"), call, (2, 7)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, dilation=(1, 2), groups=2), call, (4, 7, 6)),
    "channels last": (lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), call, (2, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(1, 2, 3, padding="same"), call, (1, 4, 4, 4)),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1, groups=2), call, (4, 3, 3)),
    "conv on frames": (lambda: nn.Conv1d(2, 3, 2), lambda f, x: f(x.flatten(0, 1)), (3, 2, 5)),
    "layer norm": (lambda: after_linear(nn.LayerNorm((2, M))), call, (2, M)),
    "group norm": (lambda: after_linear(nn.GroupNorm(2, 4)), call, (4, M)),
    "tied embedding": (lambda: nn.Embedding(5, 3), tied, (M,)),
    "padded embedding": (lambda: nn.Embedding(5, 3, padding_idx=1), lambda f, x: f(tokens(x)), (M,)),
    "sparse embedding": (lambda: nn.Embedding(5, 3, sparse=True), lambda f, x: f(tokens(x)), (M,)),
    "transformer": (attention, call, (M, M)),
    "checkpointed": (mlp, lambda f, x: checkpoint(f, x, use_reentrant=False), (M,)),
}
OTHER = {
    "input gradient": (mlp, input_gradient, (M,)),
    "batch norm": (lambda: after_linear(nn.BatchNorm1d(M)), call, (M,)),
    "frozen batch norm": (lambda: after_linear(nn.BatchNorm1d(M).eval()), call, (M,)),
    "contrastive": (mlp, lambda f, x: f(x) @ f(x).T, (M,)),
    "reordered": (mlp, lambda f, x: f(x).roll(1, 0), (M,)),
    "shared input": (mlp, lambda f, x: x @ f(torch.eye(M, dtype=x.dtype)), (M,)),
    "log std": (lambda: raw((M,)), lambda p, x: x * p[0].exp() + p[0], (M,)),
    "weight on the left": (lambda: raw((M, M)), lambda p, x: (p[0] @ x.T).T, (M,)),
    "one parameter per sample": (lambda: raw((M, M), (M, 1)), lambda p, x: (x + p[0]) * p[1], (M,)),
    "matrix times vector": (lambda: raw((M,)), lambda p, x: x @ p[0], (M,)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(M, 2)), call, (M,)),
    "prelu": (lambda: after_linear(nn.PReLU()), call, (M,)),
    "lstm": (lambda: nn.LSTM(M, 3, batch_first=True), lambda f, x: f(x)[0], (4, M)),
    "gru": (lambda: nn.GRU(M, 3, batch_first=True), lambda f, x: f(x)[0], (4, M)),
}


def build(case, dtype=torch.float64):
    torch.manual_seed(0)
    make, forward, shape = case
    model = make().to(dtype)
    outputs = forward(model, torch.randn(M, *shape, dtype=dtype)).reshape(M, -1)
    return (outputs - torch.randn_like(outputs)).square().sum(1), list(model.parameters())


def assert_matches_a_loop_over_samples(losses, parameters):
    rows = [torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in losses]
    batch = moments.BatchGradient(losses, parameters)
    gradients, variances = batch.mean, batch.variances()
    tolerance = 1e-9 if losses.dtype == torch.float64 else 1e-4
    for gradient, variance, per_sample in zip(gradients, variances, zip(*rows, strict=True), strict=True):
        expected = torch.stack([g.to_dense() for g in per_sample])
        torch.testing.assert_close(gradient, expected.mean(0), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(variance, expected.var(0) / M, rtol=tolerance, atol=tolerance)


@pytest.fixture
def fast_path_only(monkeypatch):
    monkeypatch.setattr(moments, "_general_variances", lambda *_: pytest.fail("took the slow path"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FAST)
def test_common_layers_need_no_backward_pass_per_sample(name, dtype, fast_path_only):
    assert_matches_a_loop_over_samples(*build(FAST[name], dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OTHER)
def test_any_other_model_is_right_too(name, dtype):
    assert_matches_a_loop_over_samples(*build(OTHER[name], dtype))


def test_weight_decay_changes_the_gradient_and_stays_fast(fast_path_only):
    losses, parameters = build(FAST["mlp"])
    assert_matches_a_loop_over_samples(parameters[0].abs().sum() + losses + parameters[2].square().sum(), parameters)


def test_a_regulariser_beside_a_layer_without_a_rule():
    losses, parameters = build(OTHER["prelu"])
    assert_matches_a_loop_over_samples(losses + losses.mean() + sum(p.square().sum() for p in parameters), parameters)


@pytest.mark.parametrize("case", [FAST["conv2d"], FAST["tied embedding"], OTHER["batch norm"]])
def test_chunks_give_the_same_answer(case, monkeypatch):
    monkeypatch.setattr(moments, "CHUNK_ELEMENTS", 70)
    assert_matches_a_loop_over_samples(*build(case))
