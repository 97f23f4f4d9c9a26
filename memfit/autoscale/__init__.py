"""The batch autoscaler. It depends on torch, and on no other part of memfit."""

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan

__all__ = ["Autoscaler", "BudgetError", "Plan"]
