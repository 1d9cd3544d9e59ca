# The defaults on tasks that no setting was chosen on: stro compare configs/untuned.yaml --out studies/untuned
# Three of them need `pip install box2d pygame-ce`.
envs: [Blackjack-v1, CliffWalking-v1, MountainCar-v0, LunarLander-v3, LunarLanderContinuous-v3, BipedalWalker-v3,
       Pusher-v5, HumanoidStandup-v5]
steps: 150k
seeds: 3

variants:
  STRO: {preset: general}
  stock PPO: {algo: ppo, preset: stock}
