"""The probabilistic line search of Mahsereci and Hennig (arXiv 1502.02846), as a scalar routine and an optimiser."""

from .optimizer import ProbabilisticLineSearch
from .scalar import SearchResult, SearchStatus, StepMemory, search

__all__ = ["ProbabilisticLineSearch", "SearchResult", "SearchStatus", "StepMemory", "search"]
