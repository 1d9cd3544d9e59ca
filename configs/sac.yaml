# SAC to 100k steps, which takes 30 to 90 minutes a task on one core: stro compare configs/sac.yaml --out studies/sac
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Swimmer-v5, Humanoid-v5,
       shimmy:dm_control/walker-walk-v0, shimmy:dm_control/cheetah-run-v0, shimmy:dm_control/reacher-easy-v0,
       shimmy:dm_control/finger-turn_easy-v0, shimmy:dm_control/cartpole-swingup-v0, shimmy:dm_control/ball_in_cup-catch-v0,
       shimmy:dm_control/finger-spin-v0, shimmy:dm_control/walker-stand-v0]
steps: 100k

variants:
  STRO: {seeds: [50, 51, 52]}
  SAC: {seeds: [50]}
