"""Decides what to tell a user whose budget holds no plan."""

import math
from collections.abc import Sequence

from memfit.autoscale.errors import BudgetError
from memfit.data.geometry import Size
from memfit.errors import UserError


def over_budget(cause: str, error: BudgetError, changes: Sequence[str] = ()) -> UserError:
    """`changes` are overrides that have been planned, and fit. A larger budget is listed first."""
    overrides = [f"memory.budget={math.ceil(error.minimum_bytes / 1e6)}MB", *changes]
    heading = "This would fit."
    if changes:
        heading = "Each of these would fit. All but the first change the recipe, and so the result."
    return UserError("\n  ".join([f"{cause} {error}\n{heading}", *overrides]))


def too_large(what: str, size: Size, error: BudgetError, changes: Sequence[str] = ()) -> UserError:
    """Return the error for one input of a prediction. `what` has its article, as in "a page"."""
    cause = f"memory.budget is too small for {what} of {size[1]}x{size[0]} at this data.scale."
    return over_budget(cause, error, changes)
