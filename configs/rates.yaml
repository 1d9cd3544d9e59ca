# How fast do the on-policy baselines step on this machine? stro compare configs/rates.yaml --out studies/rates
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5]
steps: 12288
seeds: 1
eval_episodes: 1

variants:
  PPO: {}
  TRPO: {}
  stock PPO: {algo: ppo, preset: stock}
  stock TRPO: {algo: trpo, preset: stock}
