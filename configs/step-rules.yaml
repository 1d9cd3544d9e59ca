# Does the probabilistic line search beat the measured step? stro compare configs/step-rules.yaml --out studies/step-rules
envs: [HalfCheetah-v5, Hopper-v5, Reacher-v5]
steps: 150k
# This study chooses a default, so it keeps off the seeds that results are reported on.
seeds: [100, 101, 102]
baselines: [measured]

variants:
  measured: {}
  search in policy: {step_rule: probabilistic}
  search in critic: {critic_step_rule: probabilistic}
