"""Solvers for min f(x) + w·|x|₁. Names load on first use, so `lasso` and `l1_logistic` never import torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
