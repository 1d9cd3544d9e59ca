# Half the budget, against SAC's published scores: stro compare configs/mujoco-500k.yaml --out studies/mujoco-500k
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
steps: 500k

variants:
  STRO: {seeds: [60, 61, 62]}
