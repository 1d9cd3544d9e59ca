"""Steps per second on the CPU and on a CUDA GPU, and the device that `auto` picks. Needs a GPU."""

import time

import torch

from stro import STRO

CASES = [
    *(
        (
            f"Pendulum, {n}x{n}",
            "MlpPolicy",
            "Pendulum-v1",
            {"net_arch": [n, n], "n_envs": 8, "n_steps": 128, "critic_steps": 10, "surrogate": "sampled"},
            10_240,
        )
        for n in (64, 128, 256, 512)
    ),
    *((f"Pong, {n} core{'s' * (n > 1)}", "CnnPolicy", "ALE/Pong-v5", {"cores": n, "n_envs": 16}, 5120) for n in (1, 8)),
]


def rate(policy, env, settings, steps, device):
    model = STRO(policy, env, seed=0, device=device, **settings).learn(steps)  # the first updates invert more often
    began = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - began)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Case | CPU steps/s | CUDA steps/s | CUDA over CPU | `auto` |\n|---|---|---|---|---|")
    for name, policy, env, settings, steps in CASES:
        cpu, cuda = (rate(policy, env, settings, steps, device) for device in ("cpu", "cuda"))
        chosen = STRO(policy, env, **settings).device.type
        print(f"| {name} | {cpu:,.0f} | {cuda:,.0f} | {cuda / cpu:.2f} | {chosen} |", flush=True)
