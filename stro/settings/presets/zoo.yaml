# The settings that rl-baselines3-zoo tuned, for earlier versions of these environments.
extends: general
only: [ppo, trpo]

# Of `general`, only the Atari settings are the zoo's. This undoes what it chooses for other tasks.
all: {gamma: 0.99, gae_lambda: 0.95, critic_arch: null, log_std_init: 0}
ppo: {n_envs: 1, n_steps: 2048}
trpo: {n_envs: 2, n_steps: 1024}

when:
  images:
    all: {n_envs: 8, n_steps: 128, cnn: nature}

envs:
  HalfCheetah:
    ppo: {n_steps: 512, batch_size: 64, n_epochs: 20, gamma: 0.98, gae_lambda: 0.92, learning_rate: 2.06e-5,
          clip_range: 0.1, ent_coef: 4.0e-4, vf_coef: 0.58, max_grad_norm: 0.8,
          net_arch: [256, 256], activation: relu, log_std_init: -2, ortho_init: false}
    trpo: {target_kl: 0.04}
  Hopper:
    ppo: {n_steps: 512, batch_size: 32, n_epochs: 5, gamma: 0.999, gae_lambda: 0.99, learning_rate: 9.81e-5,
          ent_coef: 2.3e-3, vf_coef: 0.84, max_grad_norm: 0.7,
          net_arch: [256, 256], activation: relu, log_std_init: -2, ortho_init: false}
  Walker2d:
    ppo: {n_steps: 512, batch_size: 32, n_epochs: 20, learning_rate: 5.05e-5, clip_range: 0.1, ent_coef: 5.9e-4,
          vf_coef: 0.87, max_grad_norm: 1}
  Swimmer:
    all: {gamma: 0.9999}
    ppo: {n_envs: 4, n_steps: 1024, batch_size: 256, gae_lambda: 0.98, learning_rate: 6.0e-4}
  Humanoid:
    ppo: {n_steps: 512, batch_size: 256, n_epochs: 5, gamma: 0.95, gae_lambda: 0.9, learning_rate: 3.57e-5,
          clip_range: 0.3, ent_coef: 2.4e-3, vf_coef: 0.43, max_grad_norm: 2,
          net_arch: [256, 256], activation: relu, log_std_init: -2, ortho_init: false}
