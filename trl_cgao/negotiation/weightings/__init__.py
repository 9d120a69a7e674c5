"""The rules that turn the stakeholders' standing into their weights, by the names that `weighting` takes."""

from .cgao import CGAO
from .fixed import Fixed
from .nash import Nash
from .pooled import Pooled
from .worst_group import WorstGroup

WEIGHTINGS = {"cgao": CGAO(), "fixed": Fixed(), "nash": Nash(), "pooled": Pooled(), "worst_group": WorstGroup()}
