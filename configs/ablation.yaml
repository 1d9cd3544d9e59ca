# What is each part of the method worth? stro compare configs/ablation.yaml --out studies/ablation
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5]
steps: 200k
seeds: 5
baselines: [STRO]

variants:
  STRO: {}
  no ratio test: {ratio_test: false}
  fixed radius: {fixed_radius: 0.02}
  no forced acceptance: {forced_acceptance: false}
  no σ: {use_sigma: false}
  paper: {preset: paper}

  # μ starts at either end of a range from a tenth of its preset value to ten times that, and adapts within it.
  STRO, tenfold radius:
    {mu: 1.5, mu_min: 0.015, mu_max: 1.5, per_env: {HalfCheetah-v5: {mu: 0.8, mu_min: 0.008, mu_max: 0.8}}}
  STRO, tenth radius:
    {mu: 0.015, mu_min: 0.015, mu_max: 1.5, per_env: {HalfCheetah-v5: {mu: 0.008, mu_min: 0.008, mu_max: 0.8}}}
  TRPO: {seeds: 3}
  TRPO, tenfold radius: {algo: trpo, seeds: 3, target_kl: 0.1}
  TRPO, tenth radius: {algo: trpo, seeds: 3, target_kl: 0.001}
