"""Semidefinite programs, by Newton's method on the Douglas-Rachford residual."""

from stro.optim.semidefinite.sdpa import read_sdpa
from stro.optim.semidefinite.solver import sdp

__all__ = ["read_sdpa", "sdp"]
