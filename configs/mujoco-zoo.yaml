# The baselines with rl-baselines3-zoo's settings: stro compare configs/mujoco-zoo.yaml --out studies/mujoco-zoo
envs: [Hopper-v5, HalfCheetah-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5]
steps: 1M
seeds: 3

variants:
  zoo PPO: {algo: ppo, preset: zoo}
  zoo TRPO: {algo: trpo, preset: zoo}
