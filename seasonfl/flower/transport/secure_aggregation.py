"""Sums the nodes' arrays exactly, with Flower's SecAgg+ (Bell et al. 2020).

The nodes compute their arrays before a sum begins, and first send only their layout. A long
vector is summed in chunks, each with its own masks.
"""

import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState
from flwr.serverapp import Grid

from seasonfl.flower.transport import fixed_point
from seasonfl.flower.transport.fixed_point import Arrays, Layout
from seasonfl.flower.transport.serialization import pack_value, unpack_value
from seasonfl.utils.errors import RunFailed

_MIN_SURVIVOR_FRACTION = 0.6
_MODULUS_BITS = 32
_CHUNK_DIGITS = 2**23
"""Flower sends 8 bytes for each digit, so a message has at most 64 MiB."""
_CHUNK_KEY = "chunk"


class MaskingClient:
    """A node's side of SecAgg+, which refuses a sum of fewer than `min_node_count` nodes."""

    def __init__(self, min_node_count: int) -> None:
        self._min_node_count = min_node_count
        self.set_arrays({})

    def set_arrays(self, arrays: Arrays) -> None:
        """Make `arrays` the node's term of the next sum."""
        self._arrays = arrays
        self._chunks: dict[int, np.ndarray] = {}
        self._contexts: Any = defaultdict(lambda: Context(0, 0, {}, RecordDict(), {}))

    def run_stage(self, message: Message) -> Message:
        config: Any = message.content.config_records[RECORD_KEY_CONFIGS]
        if config[Key.STAGE] == Stage.SETUP and config[Key.THRESHOLD] < self._min_node_count:
            raise RunFailed(
                f"a secure sum needs at least {self._min_node_count} clients, "
                f"got threshold {config[Key.THRESHOLD]}"
            )
        index: Any = message.content[_CHUNK_KEY]["index"]
        return secaggplus_mod(message, self._contexts[index], partial(self._pop_chunk, index))

    def _pop_chunk(self, index: int, message: Message, _: Context) -> Message:
        """Remove and return a chunk. Two sums with it could reveal it by subtraction."""
        if self._arrays:
            digits = fixed_point.encode_arrays(self._arrays, *unpack_value(message.content))
            chunks = np.split(digits, range(_CHUNK_DIGITS, len(digits), _CHUNK_DIGITS))
            self._chunks = dict(enumerate(chunks))
            self._arrays = {}
        if index not in self._chunks:
            raise RunFailed("the node has no reply to add to a secure sum")
        vector = self._chunks.pop(index).astype(np.float64)
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([vector]), 1, {})
        return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)


def sum_arrays(
    grid: Any, node_ids: list[int], min_node_count: int, layout: Layout, round_number: int
) -> Arrays | None:
    """Return the sum of the arrays of all `node_ids`, or None if one drops out before its end.

    `grid` is a `Transport`. After a dropout nothing is unmasked, so the sum can be repeated.
    """
    node_count = len(node_ids)
    threshold = max(min_node_count, math.ceil(_MIN_SURVIVOR_FRACTION * node_count))
    digit_bits = _MODULUS_BITS - node_count.bit_length()  # the maximum without overflow
    # With these ranges, the quantization step is 1.
    workflow = SecAggPlusWorkflow(
        1.0,
        threshold,
        max_weight=1,
        clipping_range=2.0 ** (digit_bits - 1),
        quantization_range=2**digit_bits,
    )
    strategy = _SumStrategy(grid, node_ids)
    context = _create_context(strategy, round_number)

    def send_chunk_messages(index: int, messages: list[Message], **_: object) -> list[Message]:
        for message in messages:
            message.content[_CHUNK_KEY] = ConfigRecord({"index": index})
        return grid.send_and_receive(messages)

    chunks: list[tuple[Any, WorkflowState]] = []
    digit_count = max(fixed_point.count_digits(layout, digit_bits), 1)
    for index in range(math.ceil(digit_count / _CHUNK_DIGITS)):
        chunk_grid: Any = SimpleNamespace(send_and_receive=partial(send_chunk_messages, index))
        state = WorkflowState()
        chunks.append((chunk_grid, state))
        for run_stage in (
            workflow.setup_stage,
            workflow.share_keys_stage,
            workflow.collect_masked_vectors_stage,
        ):
            for content in state.nid_to_fitins.values():
                content.update(pack_value((layout, digit_bits)))
            run_stage(chunk_grid, context, state)
            if len(state.active_node_ids) < node_count:
                return None
    # Unmasking a chunk before the last is collected would expose a node that then drops out.
    while chunks:
        chunk_grid, state = chunks.pop(0)  # frees the previous chunk
        if not workflow.unmask_stage(chunk_grid, context, state):
            return None
    return fixed_point.decode_sum(np.concatenate(strategy.totals), layout, digit_bits)


class _SumStrategy(FedAvg):
    """The adapter from which SecAgg+ reads the nodes, and to which it passes their mean."""

    def __init__(self, grid: Grid, node_ids: list[int]) -> None:
        super().__init__()
        self._proxies = [GridClientProxy(node_id, grid, grid.run.run_id) for node_id in node_ids]
        self.totals: list[np.ndarray] = []

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> list:
        return [(proxy, FitIns(parameters, {})) for proxy in self._proxies]

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple:
        _, reply = results[0]  # every result holds the same mean
        [mean] = parameters_to_ndarrays(reply.parameters)
        self.totals.append(np.rint(mean * len(results)).astype(np.int32))
        return None, {}


def _create_context(strategy: _SumStrategy, round_number: int) -> LegacyContext:
    state = RecordDict()
    state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: round_number})
    state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
    return LegacyContext(Context(0, 0, {}, state, {}), strategy=strategy)
