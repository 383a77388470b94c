"""On-disk cache of run outputs and checkpoints, by job key."""

import itertools
import pickle
import threading
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from seasonfl.data.cache import get_cache_directory
from seasonfl.federation.job import Job
from seasonfl.federation.run_output import RunOutput
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import Workers
from seasonfl.runner.execution.checkpoint_store import CheckpointStore
from seasonfl.runner.execution.continuation import Continuation
from seasonfl.runner.execution.period_digests import compute_period_digests, get_fixed_settings
from seasonfl.runner.execution.progress import print_line
from seasonfl.runner.execution.serialization import dump_value
from seasonfl.utils import file_dependencies
from seasonfl.utils.errors import InputError
from seasonfl.utils.files import compute_digest, open_atomically

_MAX_CHECKPOINT_TIME_FRACTION = 0.03


class _FinishedRun(NamedTuple):
    key: str
    periods: list[str]
    row_count: int
    digest: str
    """The training digest of its last period."""

    def is_outgrown_by(self, job: Job) -> bool:
        has_periods = job.data.periods[: len(self.periods)] == self.periods
        return has_periods and job.data.rows_read > self.row_count


@dataclass
class _ChecksumWriter:
    file: IO[bytes]
    checksum: int = 0

    def write(self, content: bytes) -> int:
        self.checksum = zlib.crc32(content, self.checksum)
        return self.file.write(content)


class RunCache:
    """Checksummed pickles in `directory`. With `fresh`, entries of earlier commands are ignored."""

    def __init__(self, directory: Path, fresh: bool = False) -> None:
        self.directory = directory
        self.fresh = fresh
        self._validated_paths: set[Path] = set()
        self._next_checkpoint_time: dict[str, float] = {}
        self._used_keys: set[str] = set()
        self._periods_paths: dict[tuple[str, str], Path] = {}
        self._lock = threading.Lock()

    def load_output(self, job: Job) -> RunOutput | None:
        self._used_keys.add(job.key)
        return self._read_entry(self._get_path(job, ".run"))

    def load_checkpoint(self, job: Job) -> RunState | None:
        return self._read_entry(self._get_path(job, ".round"))

    def resume_job(self, job: Job, workers: Workers) -> tuple[RunState | None, Continuation | None]:
        """Return the latest stored state of `job`, and the checkpoints that its periods go to."""
        state = self.load_checkpoint(job)
        if not job.has_chronological_table:
            return state, None
        continuation = Continuation(job, self.get_periods_path(job))
        if state:
            continuation.delete_after(job, state.server.round.number)
            return state, continuation
        had_checkpoints = continuation.has_checkpoints()
        state = continuation.restore_state(job, workers)
        period_count = job.spec.schedule.get_stage(state.server.round.number + 1) if state else 0
        self.check_privacy_budget(job, period_count)
        if state:
            print_line(f"{job.name}: continues after {job.data.periods[period_count - 1]}")
        elif had_checkpoints:
            print_line(f"{job.name}: starts from the first period, as no checkpoint fits the data")
        return state, continuation

    def check_privacy_budget(self, job: Job, restored_period_count: int | None = None) -> None:
        """Raise InputError if a private `job` on more rows would train on finished periods again.

        `restored_period_count` defaults to all periods that a continuation may skip.
        """
        if job.spec.privacy.is_publishable("cache") or not job.has_chronological_table:
            return
        earlier = self._load_finished_run(job)
        if earlier is None or not earlier.is_outgrown_by(job):
            return
        period_count = len(earlier.periods)
        digests = compute_period_digests(job).training[:-1][:restored_period_count]
        if digests[period_count - 1 : period_count] == [earlier.digest]:
            return
        reason = "its periods or clients have changed, or its checkpoints are gone"
        if job.spec.settings.privacy.epsilon is not None:
            reason = (
                "privacy.epsilon is spent on the periods of one run; with privacy.noise_multiplier "
                "in its place, a run continues and its ε accumulates"
            )
        raise InputError(
            f"{job.name}: cannot continue the private run that ended with {earlier.periods[-1]}, "
            f"since {reason}. --fresh trains from the start, and its ε adds to the earlier run's"
        )

    def get_periods_path(self, job: Job, name: str = "") -> Path:
        """Return the checkpoint file that `job` shares with its runs on fewer or more rows.

        `name` selects the file of a baseline on the rows of `job`.
        """
        with self._lock:
            if (job.key, name) not in self._periods_paths:
                settings = get_fixed_settings(job).model_dump(
                    mode="json", exclude={"data": {"source", "test"}}
                )
                owner = [name, settings["data"]] if name else [job.name, settings]
                # Experiments of one command may differ only in their source.
                paths = (
                    self._get_path(job, ".periods", compute_digest(owner, job.data.periods[0], i))
                    for i in itertools.count()
                )
                path = next(path for path in paths if path not in self._periods_paths.values())
                if self.fresh:
                    path.unlink(missing_ok=True)
                self._periods_paths[job.key, name] = path
            return self._periods_paths[job.key, name]

    def _load_finished_run(self, job: Job) -> _FinishedRun | None:
        return CheckpointStore(self.get_periods_path(job), "finished").load_entry(0, "")

    def _replace_finished_run(self, job: Job) -> None:
        """Record `job` as finished, and delete the output of its run on fewer rows."""
        earlier = self._load_finished_run(job)
        # A private output is kept, since computing it again would spend more ε.
        is_public = job.spec.privacy.is_publishable("cache")
        if (
            is_public
            and earlier
            and earlier.is_outgrown_by(job)
            and earlier.key not in self._used_keys
        ):
            self._get_path(job, ".run", earlier.key).unlink(missing_ok=True)
        digest = compute_period_digests(job).training[-1]
        finished = _FinishedRun(job.key, job.data.periods, job.data.rows_read, digest)
        CheckpointStore(self.get_periods_path(job), "finished").save_entry(0, "", finished)

    def save_output(self, job: Job, output: RunOutput) -> None:
        if job.has_chronological_table:
            self._replace_finished_run(job)
        self._write_entry(self._get_path(job, ".run"), output, job.spec.has_user_code)
        self._get_path(job, ".round").unlink(missing_ok=True)

    def save_checkpoint(self, job: Job, state: RunState) -> None:
        """Checkpoint `state`, unless that would exceed `_MAX_CHECKPOINT_TIME_FRACTION`."""
        if time.monotonic() < self._next_checkpoint_time.get(job.key, 0):
            return
        start_time = time.monotonic()
        self._write_entry(
            self._get_path(job, ".round"),
            state.to_checkpoint(job.spec.privacy),
            job.spec.has_user_code,
        )
        duration = time.monotonic() - start_time
        self._next_checkpoint_time[job.key] = (
            time.monotonic() + duration / _MAX_CHECKPOINT_TIME_FRACTION
        )

    def _get_path(self, job: Job, suffix: str, key: str = "") -> Path:
        """Return the entry's path, outside the output directory if it identifies private rows."""
        key = key or job.key
        if job.spec.privacy.is_publishable("cache"):
            return self.directory / f"{key}{suffix}"
        private_directory = get_cache_directory() / "private"
        private_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return private_directory / f"{compute_digest(str(self.directory.resolve()), key)}{suffix}"

    def _write_entry(self, path: Path, value: Any, has_user_code: bool = False) -> None:
        self._validated_paths.add(path)
        dependencies = file_dependencies.recorded.copy() if has_user_code else None
        with open_atomically(path) as file:
            writer = _ChecksumWriter(file)
            dump_value((value, dependencies), cast(IO[bytes], writer))
            file.write(writer.checksum.to_bytes(4))

    def _read_entry(self, path: Path) -> Any:
        """Load `path`, or return None if it is missing, corrupt or has a modified dependency."""
        is_stale = self.fresh and path not in self._validated_paths
        if is_stale or not path.exists():
            return None
        stored = memoryview(path.read_bytes())
        is_intact = len(stored) > 4 and stored[-4:] == zlib.crc32(stored[:-4]).to_bytes(4)
        if not is_intact:
            return None
        value, dependencies = pickle.loads(stored[:-4])
        if dependencies and path not in self._validated_paths:
            if not dependencies.is_current():
                return None
            file_dependencies.recorded.merge(dependencies)  # a resumed run still depends on them
            self._validated_paths.add(path)
        return value
