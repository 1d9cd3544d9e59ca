# Does the probabilistic line search beat the measured step? stro compare configs/step-rules.yaml --out studies/step-rules
envs: [HalfCheetah-v5, Hopper-v5, Reacher-v5]
steps: 150k
# This study chooses a default, so it keeps off the seeds that results are reported on.
seeds: [100, 101, 102]
baselines: [measured]
preconditioner: kfac
per_env:
  HalfCheetah-v5: {mu: 0.15, mu_min: 0.06, mu_max: 0.3, std_rate: 0.25, bounds_pull: 0, critic_segment: 16}

variants:
  measured: {}
  search in policy: {step_rule: probabilistic}
  search in critic: {critic_step_rule: probabilistic}
