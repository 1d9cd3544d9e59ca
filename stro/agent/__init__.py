"""STRO on SB3, and the PPO and TRPO baselines."""
