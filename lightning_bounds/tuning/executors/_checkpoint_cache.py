"""Retention of the checkpoints of the paused jobs that are most likely to be promoted."""

from bisect import insort

from lightning_bounds.tuning.executors._job_checkpoints import JobCheckpoint

_MAX_BYTES, _MAX_COUNT = 2**31, 1024


class CheckpointCache:
    """A cache of checkpoints by candidate key, which evicts the worst job's. A miss costs only a restart."""

    def __init__(self) -> None:
        self._checkpoints: dict[tuple[str, int], JobCheckpoint] = {}
        self._ranks: list[tuple[float, float, tuple[str, int]]] = []
        self._byte_count = 0

    def add_checkpoint(self, job_key: tuple[str, int], checkpoint: JobCheckpoint, risk: float) -> None:
        """Store the ``checkpoint`` of a job that was paused with ``risk``."""
        self.pop_checkpoint(job_key)
        self._checkpoints[job_key] = checkpoint
        self._byte_count += checkpoint.byte_count
        insort(self._ranks, (-checkpoint.fraction, risk, job_key))
        while self._byte_count > _MAX_BYTES or len(self._ranks) > _MAX_COUNT:
            self.pop_checkpoint(self._ranks[-1][-1])

    def pop_checkpoint(self, job_key: tuple[str, int]) -> JobCheckpoint | None:
        """Remove and return the checkpoint of the job with ``job_key``, or return None if it has none."""
        if (checkpoint := self._checkpoints.pop(job_key, None)) is not None:
            self._ranks = [rank for rank in self._ranks if rank[-1] != job_key]
            self._byte_count -= checkpoint.byte_count
        return checkpoint
