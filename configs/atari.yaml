# The Atari benchmark: stro compare configs/atari.yaml --out studies/atari
envs: [PongNoFrameskip-v4, MsPacmanNoFrameskip-v4, SeaquestNoFrameskip-v4, BowlingNoFrameskip-v4, FreewayNoFrameskip-v4,
       PrivateEyeNoFrameskip-v4]
steps: 2M

variants:
  STRO: {seeds: 2}
  PPO: {seeds: 1}
  # Stop it after an hour: it would take many more to finish.
  TRPO: {seeds: 1, envs: [PongNoFrameskip-v4]}
