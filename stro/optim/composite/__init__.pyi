from .optimizer import ExtraStep as ExtraStep
from .regression import l1_logistic as l1_logistic
from .regression import lasso as lasso
from .torch_function import minimize as minimize
