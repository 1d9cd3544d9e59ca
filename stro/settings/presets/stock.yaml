# SB3's and sb3-contrib's own defaults, with no normalisation.
only: [ppo, trpo, sac]

all: {n_envs: 1, n_steps: 2048, gamma: 0.99, log_std_init: 0, normalize: false, masks: auto}
trpo: {cg_max_steps: 15, n_critic_updates: 10}

when:
  images:
    all: {cnn: nature}
  memory:
    ppo: {n_steps: 128, batch_size: 128, lstm_size: 256}
