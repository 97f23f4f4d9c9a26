"""Prints schedules as text."""

from memfit.autoscale.ir.printer import Printer
from memfit.autoscale.plan import format_bytes
from memfit.autoscale.schedule.actions import Kind
from memfit.autoscale.schedule.schedule import Schedule


def format_schedule(schedule: Schedule, printer: Printer) -> list[str]:
    table, lines = schedule.table, []

    def names(indices: tuple[int, ...]) -> str:
        return ", ".join(printer.name(table.values[i]) for i in indices if table.values[i])

    for stage, indices in enumerate(schedule.actions_at):
        if indices:
            micro, partition = schedule.micro[stage], table.partition
            size = f"micro-batches of {partition.samples_in(micro)}"
            size += f" in {bands} bands" if (bands := partition.bands_for(micro)) > 1 else ""
            size = size if table.loops[stage] else "whole"
            held, peak = format_bytes(schedule.held[stage]), format_bytes(schedule.memory[stage])
            time = f"{1000 * schedule.seconds[stage]:.3g} ms"
            lines.append(f"stage {stage}: {size}, {held} held, {peak} at the peak, {time}")
        for index in sorted(indices):
            action = table.actions[index]
            if action.node is None:
                verb = "offload" if action.kind is Kind.STORE else "load"
                lines.append(f"  {verb} {names(action.inputs + action.outputs)}")
                continue
            again = min(schedule.births[action.outputs[0]]) < stage if action.outputs else False
            line = f"  {'recompute' if again else 'compute'} {action.node.name}"
            kept = tuple(v for v in action.outputs if schedule.touches[v][stage].leaves)
            reduced = action.reduced if stage == action.home else ()
            for word, values in (("->", action.outputs), ("keep", kept), ("reduce", reduced)):
                line += f" {word} {names(values)}" if values else ""
            lines.append(line)
    return lines
