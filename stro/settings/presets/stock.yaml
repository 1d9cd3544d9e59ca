# SB3's and sb3-contrib's own defaults, with no normalisation.
only: [ppo, trpo]

all: {n_envs: 1, n_steps: 2048, gamma: 0.99, log_std_init: 0, normalize: false}
trpo: {cg_max_steps: 15, n_critic_updates: 10}

when:
  images:
    all: {cnn: nature}
