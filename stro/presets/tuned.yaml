# The default: settings for the environments that we know. What is under `all`, the baselines get too.
extends: general

envs:
  Ant:
    all: {gamma: 0.98, gae_lambda: 0.8, log_std_init: -1}
    stro: {n_steps: 256, damping: 10, critic_damping: 0.3, mu: 0.3, mu_min: 0.15, mu_max: 0.6, anneal: 0.7, std_rate: 0.5}
  Humanoid:
    all: {gamma: 0.97, gae_lambda: 0.8, log_std_init: -1.3, critic_arch: [128, 128]}
    stro: {n_steps: 256, damping: 1, critic_damping: 0.1, critic_rounds: 2, mu: 0.2, mu_min: 0.1, mu_max: 0.4,
           anneal: 0.5, std_rate: 1}
  Swimmer:
    all: {gamma: 0.9999, gae_lambda: 0.98, log_std_init: 0, n_envs: 2, n_steps: 1000}
    stro: {std_rate: 0.3, mu: 0.08, mu_min: 0.04, mu_max: 0.16}
