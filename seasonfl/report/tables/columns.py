"""Table columns: the summary metrics of an arm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from seasonfl.report.scale import Scale
from seasonfl.report.tables import NumericCell
from seasonfl.results.estimates import Estimate
from seasonfl.results.experiment_result import ArmResult
from seasonfl.results.summary import Summary


@dataclass(frozen=True)
class Column:
    title: str
    get_value: Callable[[Summary], Estimate | None]
    digits: int | None = None
    """The number of decimal places. None means that of the main score."""
    unit: float = 1
    needs_clients: bool = False
    """Whether the metric is undefined for centralized training."""
    limits: tuple[float, float] = (0, math.inf)
    """The range of valid values. It applies only if `digits` is set."""
    is_difference: bool = False

    def create_cell(self, arm: ArmResult, scale: Scale) -> NumericCell:
        if self.needs_clients and arm.config.control == "centralized":
            return NumericCell(None)
        spread = self.get_value(arm.summary)
        if self in (STEPS, ROWS) and spread and not spread.mean:  # not trained by gradient steps
            return NumericCell(None)
        if self.digits is not None:
            return NumericCell(
                spread and spread.clip_interval(*self.limits), self.digits, self.unit
            )
        if self.is_difference:
            return scale.create_difference_cell(spread, interval=False)
        return scale.create_cell(spread)


FINAL = Column("Final", lambda summary: summary.final)
FORWARD = Column("Prequential", lambda summary: summary.forward)
FORWARD_STEADY = Column("Excluding change points", lambda summary: summary.forward_steady)
AVERAGE_INCREMENTAL = Column(
    "Average incremental accuracy", lambda summary: summary.average_incremental
)
PEAK = Column("Peak", lambda summary: summary.peak)
MEAN_OVER_ROUNDS = Column("Mean over rounds", lambda summary: summary.mean_over_rounds)
LOWEST = Column("Minimum after first phase", lambda summary: summary.lowest_after_init)
HIGHEST = Column("Maximum after first phase", lambda summary: summary.lowest_after_init)
WORST_CLASS = Column("Worst class", lambda summary: summary.worst_class)
WORST_CLIENT = Column("Worst client", lambda summary: summary.worst_client)
FORGETTING = Column("Forgetting", lambda summary: summary.forgetting, is_difference=True)
BACKWARD_TRANSFER = Column(
    "Backward transfer", lambda summary: summary.backward_transfer, is_difference=True
)
NEXT_PHASE = Column("Zero-shot on next phase", lambda summary: summary.next_phase_accuracy)
EPSILON = Column("ε", lambda summary: summary.epsilon, 2)
STEPS = Column("Steps", lambda summary: summary.steps, 0)
ROWS = Column("Samples processed", lambda summary: summary.images, 0)
BUFFER_SIZE = Column(
    "Buffer (KB)", lambda summary: summary.buffer_bytes, 1, unit=1e3, needs_clients=True
)
BUFFER_SHARE = Column(
    "Data stored (%)", lambda summary: summary.buffer_share, 0, needs_clients=True, limits=(0, 100)
)
SENT = Column("Upload (MB)", lambda summary: summary.bytes_sent, 1, unit=1e6, needs_clients=True)
SECONDS = Column("Worker time (s)", lambda summary: summary.seconds, 0)
