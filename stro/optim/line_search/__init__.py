"""The probabilistic line search of Mahsereci and Hennig (arXiv 1502.02846), as a scalar routine and an optimiser."""

from .scalar import SearchResult, SearchStatus, StepMemory, search

__all__ = ["SearchResult", "SearchStatus", "StepMemory", "search"]
