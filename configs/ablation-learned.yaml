# What is each part worth, with the learned surrogate? stro compare configs/ablation-learned.yaml --out studies/ablation-learned
envs: [HalfCheetah-v5, InvertedDoublePendulum-v5]
surrogate: learned
steps: 40k
per_env:
  InvertedDoublePendulum-v5: {steps: 20k}
seeds: [50, 51, 52, 53, 54]

variants:
  STRO: {}
  no ratio test: {ratio_test: false, mu_expand: 1, mu_ease: 1, mu_shrink: 1}
  no σ: {use_sigma: false}
  # μ starts at either end of a range from a tenth of its default to ten times that.
  tenfold radius: {mu: 2, mu_min: 0.02, mu_max: 2}
  tenfold radius, no ratio test: {mu: 2, mu_min: 2, mu_max: 2, ratio_test: false}
  tenth radius: {mu: 0.02, mu_min: 0.02, mu_max: 2}
  tenth radius, no ratio test: {mu: 0.02, mu_min: 0.02, mu_max: 0.02, ratio_test: false}
