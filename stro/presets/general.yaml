# What an environment gets when nothing is known of it but its spaces.
ppo: {n_steps: 256}
trpo: {n_steps: 256}

images:
  all: {gamma: 0.99}
  stro:
    n_envs: 16
    n_steps: 32
    ent_coef: 0.02
    damping: 3.0e-5
    curvature_memory: 0.95
    curvature_samples: 64
    probe_samples: 128
    mu: 0.02
    mu_min: 0.01
    mu_max: 0.03
    anneal: 0.5
    critic_steps: 4
    critic_minibatch: 128
  # The Atari settings of rl-baselines3-zoo.
  ppo: {n_steps: 128, batch_size: 256, n_epochs: 4, learning_rate: 2.5e-4, clip_range: 0.1, linear_decay: true,
        ent_coef: 0.01, normalize: false}
  trpo: {n_steps: 128, batch_size: 256, n_critic_updates: 4, cg_max_steps: 10, sub_sampling_factor: 4, normalize: false}
