# The MuJoCo benchmark: stro compare configs/mujoco.yaml --out studies/mujoco
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5]
steps: 1M

variants:
  STRO: {seeds: [50, 51, 52, 53, 54]}
  PPO: {algo: ppo, seeds: 3}
  TRPO: {algo: trpo, seeds: 3}
