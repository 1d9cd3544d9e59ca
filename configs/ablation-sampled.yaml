# What is each part worth, with the sampled surrogate? stro compare configs/ablation-sampled.yaml --out studies/ablation-sampled
envs: [HalfCheetah-v5, Hopper-v5]
surrogate: sampled
steps: 150k
per_env:
  Hopper-v5: {steps: 80k}
seeds: [50, 51, 52, 53, 54]

variants:
  STRO: {}
  no ratio test: {ratio_test: false, mu_expand: 1, mu_ease: 1, mu_shrink: 1}
  no σ: {use_sigma: false}
  # μ starts at either end of a range from a tenth of its default to ten times that.
  tenfold radius: {mu: 1.5, mu_min: 0.015, mu_max: 1.5}
  tenfold radius, no ratio test: {mu: 1.5, mu_min: 1.5, mu_max: 1.5, ratio_test: false}
  tenth radius: {mu: 0.015, mu_min: 0.015, mu_max: 1.5}
  tenth radius, no ratio test: {mu: 0.015, mu_min: 0.015, mu_max: 0.015, ratio_test: false}
  paper: {preset: paper}
