"""Estimates of the objective that the subproblem maximises, each with its critic."""
