"""Gymnasium's MuJoCo v5 tasks, with all simulations stepped in one native call."""
