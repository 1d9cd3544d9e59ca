# SAC, as far as one core takes it in half an hour or so: stro compare configs/sac.yaml --out studies/sac
envs: [HalfCheetah-v5, shimmy:dm_control/walker-walk-v0]
steps: 100k

variants:
  STRO: {seeds: [50, 51, 52]}
  SAC: {seeds: [50]}
