# Do a few exact Fisher products after K-FAC pay? stro compare configs/preconditioners.yaml --out studies/preconditioners
envs: [CartPole-v1, Acrobot-v1, Pendulum-v1, Reacher-v5, InvertedDoublePendulum-v5, HalfCheetah-v5, Hopper-v5]
preset: general
surrogate: sampled
seeds: [120, 121, 122, 123, 124]
steps: 50k
per_env:
  CartPole-v1: {steps: 30k}
  Acrobot-v1: {steps: 20k}
  InvertedDoublePendulum-v5: {steps: 40k}
  HalfCheetah-v5: {steps: 120k}
  Hopper-v5: {steps: 80k}

variants:
  K-FAC: {preconditioner: kfac}
  K-FAC and CG: {preconditioner: auto}
