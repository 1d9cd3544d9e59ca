# How fast does SAC step on this machine? stro compare configs/rates-sac.yaml --out studies/rates-sac
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5]
steps: 1024
seeds: 1
eval_episodes: 1

variants:
  SAC: {}
