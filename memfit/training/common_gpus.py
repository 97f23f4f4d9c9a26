"""Works out what a recipe would need on CUDA GPUs of common sizes, without one."""

import math
from dataclasses import replace
from typing import Any

from memfit.autoscale.device.budget import SHARE_OF_FREE, Budget
from memfit.autoscale.errors import BudgetError
from memfit.autoscale.estimate import CudaEstimator
from memfit.autoscale.plan import Plan, format_bytes
from memfit.autoscale.schedule.search import OutOfTimeError, until
from memfit.progress_bars import progress_bar
from memfit.tables import table
from memfit.training.planning import Planning

_GIB = 2**30
_SIZES = (8, 4, 6, 2, 12, 16, 24)
"""Those that are likeliest to matter come first."""
ASSUMED_SIZE = 8


def on_gpu(planning: Planning, gib: int = ASSUMED_SIZE) -> Planning:
    """A budget in bytes stays as it is. `auto` and shares are taken of the GPU."""
    budget = Budget.parse(planning.memory.budget)
    share = {"auto": SHARE_OF_FREE, "%": budget.amount / 100}.get(budget.unit)
    memory = replace(planning.memory, budget=int(share * gib * _GIB)) if share else planning.memory
    return replace(planning, memory=memory, kind=CudaEstimator)


def survey_gpus(planning: Planning, deadline: float) -> tuple[list[dict[str, Any]], bool]:
    """Return plans up to the first GPU with room to spare, and whether the time sufficed."""
    free = replace(planning.memory, budget="auto", micro_batch=None, accumulation_steps=None)
    rows: dict[int, dict[str, Any]] = {}
    roomy, is_complete = math.inf, True
    for gib in progress_bar(_SIZES, "Planning for other GPUs"):
        if gib > roomy:
            continue
        there = on_gpu(replace(planning, memory=free), gib)
        try:
            with until(deadline):
                plan = there.prepare(there.autoscaler())
        except OutOfTimeError:
            is_complete = False
            break
        except BudgetError as error:
            rows[gib] = {"gib": gib, "plan": None, "minimum_bytes": error.minimum_bytes}
            continue
        rows[gib] = {"gib": gib, "plan": plan.as_dict()}
        if plan.plain_peak_bytes <= plan.budget_bytes:
            roomy = gib
    return [rows[gib] for gib in sorted(rows) if gib <= roomy], is_complete


def gpus_table(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        size = f"{row['gib']} GB"
        if row["plan"] is None:
            lines.append((size, format_bytes(row["minimum_bytes"]), "", "none fits"))
            continue
        plan = Plan(**row["plan"])
        time = f"{plan.relative_time or 1:.2f} ×" if plan.exact else ""
        lines.append((size, format_bytes(plan.peak_bytes), time, plan.means))
    return "On CUDA GPUs (estimates):\n" + table(lines, ">>><", ("GPU", "peak", "time", "plan"))
