from . import optim as optim
from .agent.algorithm import STRO as STRO
from .trust_region.tabular import solve_tabular as solve_tabular
