"""A site's node: it dispatches the server's messages, masks the sums, and logs every reply."""

import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
from flwr.common.serde import recorddict_to_proto

from seasonfl.flower.agreement.jobs import SiteData
from seasonfl.flower.bundles.manifest import ClientManifest
from seasonfl.flower.bundles.validation import UNMASKED_HINT
from seasonfl.flower.messages import protocol
from seasonfl.flower.site.site_run import SiteRun, SiteState
from seasonfl.flower.transport import fixed_point
from seasonfl.flower.transport.secure_aggregation import MaskingClient
from seasonfl.flower.transport.serialization import pack_value, unpack_value
from seasonfl.settings.layers import FlatSettings
from seasonfl.utils.errors import InputError, RunFailed
from seasonfl.utils.files import write_atomically

LOG_FILE = "messages.log"
MODEL_FILE = "model.safetensors"


class Node:
    """The handler of one site's messages. It keeps the site's rows and state in memory."""

    def __init__(
        self,
        bundle_directory: Path,
        data_path: Path | None = None,
        overrides: FlatSettings | None = None,
    ) -> None:
        self.is_finished = False
        self.input_error: InputError | None = None
        self._bundle_directory = bundle_directory
        self._manifest = ClientManifest.from_bundle(bundle_directory)
        self._load_data = partial(SiteData, bundle_directory, self._manifest, data_path, overrides)
        self._data = self._load_data()
        self._masking = MaskingClient(self._manifest.min_site_count)
        self._is_started = False
        self._runs: dict[str, SiteRun] = {}
        self._run: SiteRun | None = None

    def handle_message(self, message: Message) -> Message:
        """Return the reply. An exception's message may quote rows, so only RunFailed's is sent."""
        try:
            kind, content, value = self._answer_message(message)
            reply = Message(content, reply_to=message)
            summary = f"{recorddict_to_proto(content).ByteSize():,} bytes: {describe_value(value)}"
        except Exception as error:
            code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
            summary = str(error)
            is_expected = isinstance(error, InputError | RunFailed)
            if not self._is_started:
                code = ErrorCode.CLIENT_APP_CRASHED
                summary = "the node was restarted"
            else:
                if is_expected and self._run is None:  # the site's file does not fit the others'
                    self.input_error = InputError(str(error))
                    self.is_finished = True
                else:
                    logging.exception("The site failed")
                if not isinstance(error, RunFailed):
                    summary = f"{type(error).__name__}, described in the node's log"
            kind = "error"
            reply = Message(Error(code, summary), reply_to=message)
        time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        with (self._bundle_directory / LOG_FILE).open("a", encoding="utf-8") as log:
            log.write(f"{time} round {message.metadata.group_id}, {kind}, {summary}\n")
        return reply

    def _answer_message(self, message: Message) -> tuple[str, RecordDict, Any]:
        """Return the reply's kind, its content, and the value that the content holds."""
        secure_config = message.content.config_records.get(RECORD_KEY_CONFIGS)
        stage = secure_config[Key.STAGE] if secure_config else None
        request: Any
        task, request = (None, None) if stage else unpack_value(message.content)
        if not self._is_started and task != protocol.START_TASK:
            raise RunFailed("the run has not started")
        if task is None:
            content = self._masking.run_stage(message).content
            return f"secure sum ({stage!s})", content, dict(content[RECORD_KEY_CONFIGS])

        kind = f"{task} ({request.task})" if task == protocol.TRAIN_TASK else task
        reply = self._mask_reply(self._run_task(task, request))
        if isinstance(reply, protocol.MaskedReply):
            kind += ", names and shapes of the masked arrays"
        return kind, pack_value(reply), reply

    def _mask_reply(self, reply: Any) -> Any:
        """Withhold the arrays of `reply` for a secure sum. The bundle decides, never the server."""
        self._masking.set_arrays({})
        if _is_array_dict(reply):
            reply = protocol.SumTerms(reply, {})
        if not isinstance(reply, protocol.SumTerms):
            return reply
        for name, array in reply.clear.items():
            if self._manifest.secure or (self._manifest.masks_sums and array.ndim):
                raise RunFailed(f"{_format_key(name)} cannot be summed, and so {UNMASKED_HINT}")
        if not (self._manifest.masks_sums and reply.maskable):
            return {**reply.maskable, **reply.clear}
        self._masking.set_arrays(reply.maskable)
        return protocol.MaskedReply(fixed_point.get_layout(reply.maskable), reply.clear)

    def _run_task(self, task: str, request: Any) -> Any:
        tasks: dict[str, Callable[[Any], Any]] = {
            protocol.START_TASK: self._start_over,
            protocol.RESTORE_TASK: self._restore_run,
            protocol.FINISH_TASK: self._save_model,
            **self._data.tasks,
            **(self._run.tasks if self._run else {}),
        }
        if task not in tasks:
            raise RunFailed(f"the site does not answer task {task!r}")
        return tasks[task](request)

    def _start_over(self, _: None) -> None:
        """Forget any earlier agreement and runs, as when the server has been restarted."""
        if self._is_started:
            self._data = self._load_data()
        self._is_started = True
        self._runs = {}
        self._run = None

    def _restore_run(self, request: protocol.RestoreRequest) -> bool:
        """Switch to the requested run and checkpoint, and return whether the site has that."""
        self._run = self._get_run(request.run)
        checkpoint_id = request.checkpoint_ids.get(self._manifest.site)
        if self._data.job.spec.settings.privacy.protects_rows:  # the state is in the ledger
            return True
        state = SiteState()
        if checkpoint_id:
            checkpoints = self._get_run(checkpoint_id.run).checkpoints
            state = checkpoints.load_round(checkpoint_id.round_number, checkpoint_id.nonce)
        if request.trial_round:
            saved_round = checkpoint_id.round_number if checkpoint_id else 0
            return bool(state) and not self._run.has_rows_between(saved_round, request.trial_round)
        if state is None:
            raise RunFailed("the site's rows changed during the run; start the server again")
        self._run.state = state
        return True

    def _get_run(self, name: str) -> SiteRun:
        if name not in self._runs:
            data = self._data
            job = data.job
            if name != protocol.MAIN_RUN:
                if job.spec.settings.privacy.protects_rows:
                    raise RunFailed(f"run {name!r} would exceed the site's privacy budget")
                job = job.refit_job if name == protocol.REFIT_RUN else data.plan_local_job()
            self._runs[name] = SiteRun(
                self._bundle_directory, self._manifest, name, job, data.client_index
            )
        return self._runs[name]

    def _save_model(self, content: bytes) -> bool:
        path = self._bundle_directory / MODEL_FILE
        write_atomically(path, content)
        print(f"Wrote {path}. {path.with_name(LOG_FILE)} lists what was sent.", flush=True)
        self.is_finished = True
        return True


def describe_value(value: Any) -> str:
    """Describe the arrays in `value` by dtype and shape, and quote its other values."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, bytes):
        return f"bytes[{len(value)}]"
    if isinstance(value, Mapping):
        items = (f"{_format_key(key)}: {describe_value(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_value, value))}]"
    return repr(value)


def _format_key(key: Any) -> str:
    parts = key if isinstance(key, tuple) else [key]
    return repr("/".join(str(part) for part in parts if part is not None))


def _is_array_dict(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, np.ndarray) for item in value.values())
