"""Decide when a rank commits its results.

A commit that is due by time returns only when its file is in place. One that is due by size runs in a thread, so that
the job continues while the disk works. Two threads let one file be encoded while another is flushed.
"""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .result_buffer import ResultBuffer
from .result_directory import ResultDirectory

_MAX_RUNNING_COMMITS = 2


class Committer:
    def __init__(self, directory: ResultDirectory, job_id: str, tree_spec: Any, interval_seconds: float) -> None:
        """`tree_spec` is that of the committed results, or None if there are none."""
        self._directory, self._job_id, self._interval_seconds = directory, job_id, interval_seconds
        self.buffer = ResultBuffer(tree_spec)
        self._executor = ThreadPoolExecutor(_MAX_RUNNING_COMMITS, "rankwise-commit")
        self._running_commits = deque[Future[None]]()
        self._last_commit_time = time.monotonic()

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit_time >= self._interval_seconds:
            self.commit_results()
        elif self.buffer.is_full:
            self._wait_for_commits(max_running_count=_MAX_RUNNING_COMMITS - 1)
            self._running_commits.append(self._executor.submit(self._write_file, self._take_buffer()))

    def commit_results(self) -> None:
        """Commit all results. After an error, those of the failed commit are left to the job's next run."""
        if self.buffer:
            self._write_file(self._take_buffer())
        self._wait_for_commits(max_running_count=0)
        self._last_commit_time = time.monotonic()

    def close(self) -> None:
        self._executor.shutdown()

    def _take_buffer(self) -> ResultBuffer:
        buffer, self.buffer = self.buffer, ResultBuffer(self.buffer.tree_spec)
        self._last_commit_time = time.monotonic()
        return buffer

    def _write_file(self, buffer: ResultBuffer) -> None:
        self._directory.commit_results(self._job_id, buffer.build_file_contents())

    def _wait_for_commits(self, *, max_running_count: int) -> None:
        """Raise the error of a commit that has failed."""
        commits = self._running_commits
        while len(commits) > max_running_count or (commits and commits[0].done()):
            commits.popleft().result()
