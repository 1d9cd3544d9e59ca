"""Train an l1-regularised network on the MNIST sample with ExtraStep and with proximal SGD.

Both get the same number of gradients, so proximal SGD takes twice the steps. Its learning rate is the best of a
grid on a seed of its own, and ExtraStep keeps its defaults.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mnist import load_mnist
from torch import Tensor, nn

from stro.optim import ExtraStep
from stro.optim.proximal import soft_threshold

WEIGHT, BATCH_SIZE, GRADIENTS, HIDDEN = 5e-4, 256, 2000, 64
SEEDS, RATES = range(3), (0.1, 0.3, 1.0)
OUTPUT = Path(__file__).parents[1] / "docs/results/sparse_network.json"


class ProximalSGD(torch.optim.SGD):
    def step(self, closure: Callable[[], Tensor]) -> None:
        self.zero_grad()
        super().step(closure)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data = soft_threshold(parameter.data, group["lr"] * group["weight"])


def train(make: Callable, steps: int, data: tuple[Tensor, ...], seed: int) -> dict[str, float]:
    images, labels, test_images, test_labels = data
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))
    matrices, biases = [model[0].weight, model[2].weight], [model[0].bias, model[2].bias]
    optimizer = make([{"params": matrices, "weight": WEIGHT}, {"params": biases, "weight": 0.0}])

    def closure(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        return loss

    start = time.process_time()
    for rows in torch.randint(len(images), (steps, BATCH_SIZE)):
        optimizer.step(partial(closure, images[rows], labels[rows]))
    seconds = time.process_time() - start
    with torch.no_grad():
        weights = nn.utils.parameters_to_vector(matrices)
        return {
            "Objective": float(nn.functional.cross_entropy(model(images), labels) + WEIGHT * weights.abs().sum()),
            "Exact zeros, %": 100 * float((weights == 0).float().mean()),
            "Test accuracy, %": 100 * float((model(test_images).argmax(1) == test_labels).float().mean()),
            "Seconds": seconds,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=os.environ.get("STRO_TEST_DATA"), help="holds mnist_5k.csv.gz")
    if (folder := parser.parse_args().data) is None:
        parser.error("name the data folder, or set STRO_TEST_DATA")
    torch.set_num_threads(1)
    data = load_mnist(folder)
    rate = min(RATES, key=lambda lr: train(partial(ProximalSGD, lr=lr), GRADIENTS, data, len(SEEDS))["Objective"])
    methods = {
        "ExtraStep, coordinate": (ExtraStep, GRADIENTS // 2),
        "ExtraStep, full": (partial(ExtraStep, lbfgs="full"), GRADIENTS // 2),
        f"Proximal SGD, lr {rate}": (partial(ProximalSGD, lr=rate), GRADIENTS),
    }
    results = {name: [train(*method, data, seed) for seed in SEEDS] for name, method in methods.items()}
    OUTPUT.write_text(json.dumps(results, indent=1) + "\n")

    digits = {"Objective": 3, "Exact zeros, %": 1, "Test accuracy, %": 1, "Seconds": 1}
    print(f"| Optimiser | {' | '.join(digits)} |\n|---|{'--:|' * len(digits)}")
    for name, runs in results.items():
        columns = (([run[key] for run in runs], places) for key, places in digits.items())
        print(f"| {name} | {' | '.join(f'{np.mean(v):.{n}f} ± {np.std(v, ddof=1):.{n}f}' for v, n in columns)} |")


if __name__ == "__main__":
    main()
