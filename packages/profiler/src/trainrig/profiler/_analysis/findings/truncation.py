"""Finding `truncated_trace`: the profiler did not keep every event."""

from ..._model.table import EventTable
from .finding import Finding

KIND = "truncated_trace"


def find_truncation(table: EventTable) -> list[Finding]:
    """Report the signs of lost events that the reader met."""
    losses = table.columns.losses
    if not losses:
        return []
    message = f"the trace is incomplete, so every figure may be too low: {losses[0]}"
    advice = "Read the .xplane.pb beside a trace.json.gz; otherwise record fewer steps."
    return [Finding(KIND, message, advice, cost_us=0.0, evidence={"losses": losses})]
