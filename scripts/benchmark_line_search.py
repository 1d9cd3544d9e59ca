"""The probabilistic line search beside SGD and Adam, training a two-layer network on the MNIST sample.

`time` compares the cost of one evaluation, on other models too. `error` repeats Mahsereci and Hennig's experiment:
the test error from each initial step, after the same number of batches for every method.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from mnist import load_mnist
from torch import Tensor, nn

from stro.optim import ProbabilisticLineSearch

RESULTS = Path(__file__).parent.parent / "docs" / "results"
EPOCHS = {10: 10, 100: 30}  # by batch size
STEPS = [1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0]
METHODS: dict[str, tuple[Callable[..., torch.optim.Optimizer], list[float]]] = {
    "Line search": (ProbabilisticLineSearch, STEPS),
    "SGD": (torch.optim.SGD, sorted([*STEPS, 0.3, 3.0])),  # finer where its best rate lies
    "Adam": (partial(torch.optim.Adam, fused=True), STEPS),
}

Data = tuple[Tensor, Tensor, Tensor, Tensor]


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


class RowLSTM(nn.LSTM):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.view(-1, 28, 28))[0][:, -1]


def convolutional(normalisation: type[nn.Module]) -> nn.Module:
    stages = [(nn.Conv2d(a, b, 3, stride=2), normalisation(b), nn.ReLU()) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *itertools.chain(*stages), nn.Flatten(), nn.Linear(1152, 10))


def transformer() -> nn.Module:
    encoder = nn.TransformerEncoderLayer(112, 4, 128, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (7, 112)), encoder, nn.Flatten(), nn.Linear(784, 10))


# (name, model, batch size, evaluations timed)
TIMED = [
    ("784-100-10", partial(network, 100), 10, 500),
    ("784-100-10", partial(network, 100), 100, 200),
    ("784-800-10", partial(network, 800), 10, 200),
    ("784-800-10", partial(network, 800), 100, 50),
    ("CNN", partial(convolutional, nn.Identity), 32, 50),
    ("Transformer layer", transformer, 32, 20),
    ("CNN with batch norm", partial(convolutional, nn.BatchNorm2d), 32, 10),
    ("LSTM", lambda: nn.Sequential(RowLSTM(28, 32, batch_first=True), nn.Linear(32, 10)), 32, 10),
]


def batches(data: Data, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        order = torch.randperm(len(data[0]))
        yield from zip(data[0][order].split(size), data[1][order].split(size), strict=True)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, stream: Iterator, budget: int) -> tuple[int, int]:
    """Step until `budget` batches are used. Returns the evaluations and the steps made."""
    evaluations = steps = 0

    def loss(reduction: str) -> Tensor:
        nonlocal evaluations
        evaluations += 1
        images, labels = next(stream)
        return nn.functional.cross_entropy(model(images), labels, reduction=reduction)

    while evaluations < budget:
        steps += 1
        if isinstance(optimizer, ProbabilisticLineSearch):
            optimizer.step(partial(loss, "none"))
        else:
            optimizer.zero_grad()
            loss("mean").backward()
            optimizer.step()
    return evaluations, steps


def spread(values: list[float], digits: int = 1) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def compare_time(data: Data, repeats: int) -> list[dict]:
    print("| Model | Batch | SGD, µs | Line search / SGD | Adam / SGD |\n|---|---|---|---|---|")
    rows = []
    for label, make_model, size, budget in TIMED:
        stream = itertools.cycle(itertools.islice(batches(data, size), len(data[0]) // size))
        seconds: dict[str, list[float]] = {name: [] for name in METHODS}
        for seed, (name, (make, _)) in itertools.product(range(repeats), METHODS.items()):
            torch.manual_seed(seed)
            model = make_model()
            optimizer = make(model.parameters(), 1e-3 if name == "Adam" else 0.1)
            train(model, optimizer, stream, 3)
            start = time.process_time()
            evaluations, _ = train(model, optimizer, stream, budget)
            seconds[name].append((time.process_time() - start) / evaluations)
        ratios = [[a / b for a, b in zip(seconds[name], seconds["SGD"], strict=True)] for name in METHODS]
        micros = 1e6 * statistics.mean(seconds["SGD"])
        print(f"| {label} | {size} | {micros:.0f} | {spread(ratios[0])} | {spread(ratios[2])} |")
        rows.append({"model": label, "batch": size, "seconds_per_evaluation": seconds})
    return rows


def compare_error(data: Data, seeds: int) -> list[dict]:
    rows = []
    for (size, epochs), (name, (make, steps)) in itertools.product(EPOCHS.items(), METHODS.items()):
        for step in steps:
            errors, costs = [], []
            for seed in range(1, seeds + 1):
                torch.manual_seed(seed)
                model = network(100)
                budget = epochs * len(data[0]) // size
                evaluations, taken = train(model, make(model.parameters(), step), batches(data, size), budget)
                errors.append(round(100 * (model(data[2]).argmax(1) != data[3]).double().mean().item(), 2))
                costs.append(round(evaluations / taken, 3))
            rows.append({"batch": size, "method": name, "step": step, "error": errors, "evaluations_per_step": costs})
    return rows


def print_errors(rows: list[dict]) -> None:
    cells = {(row["step"], row["batch"], row["method"]): spread(row["error"]) for row in rows}
    columns = list(itertools.product(EPOCHS, METHODS))
    print("| Step |", *(f"{name}, batch {size} |" for size, name in columns))
    print("|---" * (len(columns) + 1) + "|")
    for step in METHODS["SGD"][1]:
        print(f"| {step:g} |", *(f"{cells.get((step, *column), '')} |" for column in columns))
    for size in EPOCHS:
        ours, sgd = ([r for r in rows if (r["batch"], r["method"]) == (size, name)] for name in ("Line search", "SGD"))
        gaps = [statistics.mean(r["error"]) - min(statistics.mean(s["error"]) for s in sgd) for r in ours]
        costs = [cost for r in ours for cost in r["evaluations_per_step"]]
        print(f"\nBatch {size}: {spread(gaps)} points above the best SGD, {spread(costs, 2)} evaluations per step.")


def plot_errors(rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, size in zip(figure.subplots(1, len(EPOCHS), sharey=True), EPOCHS, strict=True):
        for name, (_, steps) in METHODS.items():
            errors = [row["error"] for row in rows if (row["batch"], row["method"]) == (size, name)]
            axes.plot(steps, list(map(statistics.mean, errors)), "o-", label=name)
            axes.fill_between(steps, list(map(min, errors)), list(map(max, errors)), alpha=0.2)
        axes.set(xscale="log", yscale="log", title=f"Batch {size}", xlabel="Initial step or learning rate")
        axes.set_yticks([5, 7, 10, 20, 50, 90], ["5", "7", "10", "20", "50", "90"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Test error, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", nargs="?", choices=["time", "error"], default="time")
    parser.add_argument("--data", default=os.environ.get("STRO_TEST_DATA"), help="a folder with mnist_5k.csv.gz")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not args.data:
        parser.error("pass --data or set STRO_TEST_DATA")
    torch.set_num_threads(1)
    data, path = load_mnist(args.data), RESULTS / f"line-search-{args.experiment}.json"
    if args.experiment == "time":
        rows = compare_time(data, args.seeds)
    else:
        rows = compare_error(data, args.seeds)
        print_errors(rows)
        plot_errors(rows, path.with_suffix(".png"))
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
