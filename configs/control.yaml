# dm_control's tasks, which need `pip install '.[suites]'`: stro compare configs/control.yaml --out studies/control
envs:
  # These had a part in choosing the defaults.
  - shimmy:dm_control/walker-walk-v0
  - shimmy:dm_control/cheetah-run-v0
  - shimmy:dm_control/reacher-easy-v0
  - shimmy:dm_control/finger-turn_easy-v0
  # These had none.
  - shimmy:dm_control/cartpole-swingup-v0
  - shimmy:dm_control/ball_in_cup-catch-v0
  - shimmy:dm_control/finger-spin-v0
  - shimmy:dm_control/walker-stand-v0
steps: 100k
seeds: [50]

variants:
  STRO: {seeds: [50, 51, 52, 53, 54]}
  PPO:
  TRPO:
