# The default: settings for the environments that we know. What is under `all`, the baselines get too.
extends: general

envs:
  # A stroke pays off hundreds of steps later.
  Swimmer:
    all: {gamma: 0.9999, gae_lambda: 0.98, log_std_init: 0, n_envs: 2, n_steps: 1024}
    stro: {n_steps: 1024, bounds_pull: 0, critic_steps: 10, critic_minibatch: 1024, critic_lambda: 0.98,
           std_rate: 0.3, mu: 0.08, mu_min: 0.04, mu_max: 0.16, anneal: 0.45}
  # The usual noise costs more than a young Ant earns.
  Ant:
    all: {log_std_init: -1.5}
  # With the usual noise, which is a little less, more of its seeds learn slowly.
  Humanoid:
    all: {log_std_init: -1.5}
