"""Saves checkpoints and snapshots in the background, while the devices keep training."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax

from attn_jax.core.model.stacks import unstacked
from attn_jax.core.model.transformer import Params
from attn_jax.devices.hosts import Hosts
from attn_jax.errors import TemporaryError, only_reporting
from attn_jax.files.paths import AnyPath
from attn_jax.storage.checkpoints import Bookmark, check_reads_back, checksum, prune, write_bookmark, write_step
from attn_jax.storage.run_folder import RunFolder

_MAX_PENDING = 2  # a snapshot and a checkpoint; each holds a copy in the host's memory
_TOPIC = "checkpoints"


class Saver:
    """Saves in order on a background thread. After a failure no more are tried, and leaving the block raises it.

    Every host hands in its replica. They compare checksums, the leader writes, and all learn whether it succeeded.
    """

    def __init__(self, run: RunFolder, hosts: Hosts, *, keep_snapshots: int, saved_step: int | None) -> None:
        self.failure: Exception | None = None
        self.saved_step = saved_step  # of the newest checkpoint, which may still be on its way
        self._run, self._hosts, self._keep_snapshots = run, hosts, keep_snapshots
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: deque[Future[None]] = deque()
        self._has_verified = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, other_failure: object, *_: object) -> None:
        self._thread.shutdown()
        if self.failure and other_failure is None:
            raise self.failure

    def checkpoint(self, trees: Mapping[str, Any], mark: Bookmark) -> None:
        """Saves a checkpoint. If this step is saved already, only its bookmark is rewritten."""
        if mark.step == self.saved_step:
            self._submit(lambda: self._by_leader(lambda: write_bookmark(self._run, mark)))
        else:
            self._save(self._run.checkpoints / str(mark.step), trees, mark)
            self.saved_step = mark.step

    def snapshot(self, step: int, weights: Params) -> None:
        self._save(self._run.snapshots / str(step), {"weights": weights}, None)

    def _save(self, folder: AnyPath, trees: Mapping[str, Any], mark: Bookmark | None) -> None:
        while len(self._pending) >= _MAX_PENDING:
            self._pending.popleft().result()
        # The devices wait only for this. On a CPU, `device_get` gives views of memory that the next step reuses.
        copies = jax.tree.map(lambda x: x if x.flags.owndata else x.copy(), jax.device_get(trees))
        self._pending.append(self._submit(lambda: self._write(folder, unstacked(copies), mark)))

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def run_unless_failed() -> None:
            try:
                if not self.failure:  # a checkpoint past a failed snapshot would leave a gap in the average
                    work()
            except Exception as error:
                self.failure = error

        return self._thread.submit(run_unless_failed)

    def _write(self, folder: AnyPath, trees: Mapping[str, Any], mark: Bookmark | None) -> None:
        checksums = {name: checksum(tree) for name, tree in trees.items()}
        if any(theirs != checksums for theirs in self._hosts.gather(checksums, _TOPIC)):
            raise TemporaryError(
                f"the hosts' weights are no longer identical, so {folder} was not written. Start all again to go on "
                "from the last checkpoint. If it happens again, a device may be faulty."
            )

        def write() -> None:
            write_step(folder, trees, checksums, mark)
            if mark and not self._has_verified:
                check_reads_back(folder, trees)
                self._has_verified = True

        self._by_leader(write)

    def _by_leader(self, write: Callable[[], None]) -> None:
        def write_and_prune() -> None:
            self._run.check_claim()
            write()
            self._run.check_claim()
            with only_reporting("removing old checkpoints"):
                prune(self._run, keep_snapshots=self._keep_snapshots)

        self._hosts.by_leader(write_and_prune, _TOPIC)
