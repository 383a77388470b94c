"""The names and the requests of the tasks that follow the sites' agreement on a job."""

from typing import NamedTuple

import numpy as np

from seasonfl.federation.evaluation.forward import PeriodRequest
from seasonfl.flower.transport.fixed_point import Arrays, Layout
from seasonfl.methods.messages import Broadcast
from seasonfl.results.calibration import Calibration

START_TASK = "start"
RESTORE_TASK = "restore"
SAVE_TASK = "save"
TRAIN_TASK = "train"
LABELS_TASK = "sum labels"
FORWARD_TASK = "score period"
HELD_OUT_TASK = "score held-out rows"
FINISH_TASK = "finish"

MAIN_RUN = "main"
REFIT_RUN = "refit"
LOCAL_RUN = "local"


class Notice(NamedTuple):
    """Replaces a reply that the site withholds. The server prints it once."""

    text: str


class SumTerms(NamedTuple):
    """The result of a site's task whose arrays are not all for a secure sum."""

    maskable: Arrays
    clear: Arrays
    """The scalars that the server reads for each site, such as the site's own score."""


class MaskedReply(NamedTuple):
    """Replaces a `SumTerms` whose `maskable` arrays wait on the site for a secure sum."""

    layout: Layout
    clear: Arrays


class CheckpointId(NamedTuple):
    run: str
    round_number: int
    nonce: str
    """Random for each start of the server, so that states with different pasts never mix."""


class RestoreRequest(NamedTuple):
    run: str
    checkpoint_ids: dict[str, CheckpointId]
    """By site, its latest checkpoint. Any other site starts from its initial state."""
    trial_round: int = 0
    """If positive, the site only says whether its checkpoint has all its rows up to this round."""


class TrainRequest(NamedTuple):
    task: str
    """The name of one of the algorithm's client tasks."""
    broadcast: Broadcast
    is_sum: bool


class ForwardRequest(NamedTuple):
    model: Broadcast
    period: PeriodRequest
    baselines: dict[str, PeriodRequest]
    label_sums: np.ndarray | None
    """The total of the sites' replies to `LABELS_TASK`, for the constant baselines."""


class HeldOutRequest(NamedTuple):
    model: Broadcast
    calibration: Calibration
