# How fast do the stock baselines step? stro compare configs/stock-rates.yaml --out studies/stock-rates
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5]
steps: 16384
seeds: 1
preset: stock
eval_episodes: 1

variants:
  PPO: {}
  TRPO: {}
