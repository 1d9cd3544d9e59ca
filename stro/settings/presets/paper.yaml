# The method as its authors state it: whole-episode returns, and minibatch steps preconditioned by the exact Fisher
# matrix. The constants are ours.
extends: tuned
only: [stro]

stro:
  surrogate: sampled
  first_rollout: null
  estimator: episodes
  # Long enough for each env to play a whole 1000-step episode with one policy.
  n_envs: 2
  n_steps: 2048
  preconditioner: cg
  damping: 0.1
  accept_ratio: -0.1
  inner_steps: 4
  minibatch_size: 1024
  critic_steps: 30
  critic_window: 16384
  bounds_pull: 0
