# What do the ratio test and the adaptive radius add? stro compare configs/ablation.yaml --out studies/ablation
envs: [Hopper-v5, HalfCheetah-v5]
steps: 300k
seeds: 3
baselines: [STRO]

variants:
  STRO: {seeds: 5}
  no ratio test: {ratio_test: false}
  fixed radius:
    fixed_radius: 0.02
    per_env:
      HalfCheetah-v5: {fixed_radius: 0.05}
  CG:
    preconditioner: cg
    envs: [Hopper-v5]
