from . import optim as optim
from . import studies as studies
from .agent.algorithm import STRO as STRO
from .trust_region.tabular import solve_tabular as solve_tabular
