# Two classic control tasks: stro compare configs/classic.yaml --out studies/classic
envs: [CartPole-v1, Pendulum-v1]
steps: 100k
seeds: 3
variants: {STRO: {}}
