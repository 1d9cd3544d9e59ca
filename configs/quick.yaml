# STRO, both forms of PPO, and TRPO on two small tasks: stro compare configs/quick.yaml --out studies/quick
envs: [CartPole-v1, InvertedPendulum-v5]
steps: 20k
seeds: 3
