"""Sets the measured peak against the budget and the prediction, for each model and share."""

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.session import Session
from memfit import BudgetError

_SAVINGS = 2, 3, 5, 8


def shares(session: Session) -> None:
    """Each peak must keep to its budget, and each prediction must be within 10%."""
    headings = "Model", *(f"1/{less}" for less in _SAVINGS)
    session.columns = dict.fromkeys(headings, "") | {"Prediction too high by at most": ".1%"}
    for model, _ in session.chosen(MODELS):
        problem = Problem(model, 16, 384, session.device, session.precision)
        context, cells, errors, holds = measure.context_bytes(problem), [], [], True
        plain = measure.predicted_plain_peak(problem) - context
        for budget in (plain // less + context for less in _SAVINGS):
            try:
                memory = measure.memory(problem, Variant("memfit", {"budget": budget}))
            except BudgetError as refusal:
                peak, verb = refusal.minimum_bytes, "needs "
            else:
                peak, verb = memory.peak + context, ""
                errors.append(memory.plan.peak_bytes / peak - 1)
            cells.append(f"{verb}{peak / 2**20:,.0f} of {budget / 2**20:,.0f}")
            holds &= peak <= budget and all(abs(error) <= 0.1 for error in errors)
        session.add(model, *cells, max(errors, default=None), meets_target=holds)
