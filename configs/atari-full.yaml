# The study of STRO's authors. We have not run it: it takes 900 million steps.
envs: [PongNoFrameskip-v4, MsPacmanNoFrameskip-v4, SeaquestNoFrameskip-v4, BowlingNoFrameskip-v4, FreewayNoFrameskip-v4,
       PrivateEyeNoFrameskip-v4]
steps: 10M
seeds: 5
variants: {STRO: {}, PPO: {}, TRPO: {}}
