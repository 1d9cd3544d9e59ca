"""Exact STRO: the method without sampling, for a known finite MDP."""
