from . import optim as optim
from . import studies as studies
from .agent.algorithm import STRO as STRO
from .tabular.solver import solve_tabular as solve_tabular
