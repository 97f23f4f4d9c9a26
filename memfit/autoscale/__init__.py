"""The batch autoscaler. It depends on torch, and on no other part of memfit."""

from memfit.autoscale.autoscaler import Autoscaler
from memfit.autoscale.errors import BudgetError
from memfit.autoscale.plan import Plan
from memfit.autoscale.wrap import plan_of, unwrap, wrap

__all__ = ["Autoscaler", "BudgetError", "Plan", "plan_of", "unwrap", "wrap"]
