# What an environment gets when nothing is known of it but its spaces and its time limit.
all: {masks: auto}
ppo: {n_steps: 256}
trpo: {n_steps: 256}

when:
  # Any discrete action.
  choices:
    stro: {exploration: 0.05, first_rollout: 128}
  # The same with one-hot observations, or more than 16 options. Each case is then rare: it needs little damping to be
  # learnt apart from the others, and time to be tried. The critic can tell the cases apart, so short traces do.
  rare:
    stro: {exploration: 0.2, damping: 0.003, mu: 0.04, mu_min: 0.016, mu_max: 0.08, gae_lambda: 0.8,
           critic_damping: 0.001}
  # Continuous actions and a time limit above 250 steps, or none.
  long:
    stro: {n_steps: 128, damping: 0.3, accept_ratio: -0.1, critic_damping: 0.003}
  # Continuous actions and a time limit of at most 250 steps, or 60. Past the limit values are bootstrapped, so a
  # longer horizon adds only noise.
  short:
    all: {gamma: 0.98, gae_lambda: 0.9}
    stro: {preconditioner: auto}
  very_short:
    all: {gamma: 0.95}
  # At least 64 observed numbers and 8 continuous actions: the gradient is mostly noise, so lean on the critic.
  large:
    all: {gamma: 0.985, gae_lambda: 0.7, critic_arch: [128, 128]}
    stro: {n_steps: 128, accept_ratio: -0.1, damping: 1, mu: 0.3, mu_min: 0.2, mu_max: 0.35, anneal: 0.7, std_rate: 0.7,
           bounds_pull: 0.12, critic_steps: 5, critic_minibatch: 1024, critic_lambda: 0.8, critic_segment: 8, critic_window: 32768,
           critic_average: 0.9, critic_damping: 0.03, preconditioner: kfac}
  images:
    all: {gamma: 0.99, gae_lambda: 0.9}
    stro:
      n_envs: 16
      n_steps: 32
      first_rollout: null
      exploration: 0
      entropy_floor: 0.5
      min_shared_norm: 0.8
      accept_ratio: -0.4
      damping: 3.0e-5
      curvature_memory: 0.9
      curvature_interval: 2
      curvature_samples: 64
      probe_samples: 128
      mu: 0.015
      mu_min: 0.0075
      mu_max: 0.024
      anneal: 0.5
      critic_steps: 4
      critic_minibatch: 128
      critic_segment: 16
      critic_window: 0
    # The Atari settings of rl-baselines3-zoo.
    ppo: {gae_lambda: 0.95, n_steps: 128, batch_size: 256, n_epochs: 4, learning_rate: 2.5e-4, clip_range: 0.1,
          linear_decay: true, ent_coef: 0.01, normalize: false}
    trpo: {n_steps: 128, batch_size: 256, n_critic_updates: 4, cg_max_steps: 10, sub_sampling_factor: 4, normalize: false}
  # Where the learned surrogate may be used. It takes many trials, so each moves μ only a little.
  learned:
    stro: {first_rollout: 128, preconditioner: kfac, mu: 0.2, mu_min: 0.1, mu_max: 0.3, accept_ratio: -0.4,
           mu_expand: 1.06, mu_ease: 0.96, mu_shrink: 0.8}
