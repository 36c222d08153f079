"""Running a build's tasks on threads, or on the caller's executor."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar, cast

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int | None], None]
"""Takes the name of a stage, how much of it is done, and its total where that is known."""

_REMOTE_TASKS = 256
"""How many tasks another executor gets at a time. Their results are small: the arrays wait in files."""


class _Recorder:
    """Records a worker process's warnings. Python has one hook for all threads, so its tasks share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._task_count = 0
        self._hook = ExitStack()
        self._caught: list[warnings.WarningMessage] = []

    def start(self) -> None:
        with self._lock:
            if not self._task_count:
                self._caught = self._hook.enter_context(warnings.catch_warnings(record=True))
                warnings.simplefilter("always", UserWarning)
            self._task_count += 1

    def stop(self) -> list[Warning | str]:
        """Return the warnings that no other task has taken."""
        with self._lock:
            self._task_count -= 1
            if not self._task_count:
                self._hook.close()
            return [self._caught.pop(0).message for _ in range(len(self._caught))]


_RECORDER = _Recorder()


def _run_remotely(_unique: bytes, task: Callable[..., Any], *arguments: Any) -> Any:
    """Return a task's result and its warnings."""
    _RECORDER.start()
    try:
        result = task(*arguments)
    finally:
        caught = _RECORDER.stop()
    return result, caught


class Workers:
    """Runs tasks. A cluster that loses a worker may run one twice, so tasks only ever create new files."""

    def __init__(self, executor: Executor | None, thread_count: int) -> None:
        self.count = thread_count
        self.share_memory = executor is None or isinstance(executor, ThreadPoolExecutor)
        self._own = executor is None
        self._executor = executor or ThreadPoolExecutor(thread_count, "treeletcl-build")
        self._unfinished: set[Future[Any]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._unfinished:
            future.cancel()
        if self._own:
            self._executor.shutdown(wait=not self._unfinished)

    def submit(self, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Start a task. It is cancelled if the build ends before `result` is called."""
        if self.share_memory:
            future = self._executor.submit(task, *arguments)
        else:
            # Dask would take two tasks with equal arguments for one, and give both the same temporary files.
            future = self._executor.submit(_run_remotely, os.urandom(16), task, *arguments)
        self._unfinished.add(future)
        return future

    def result(self, future: Future[Result]) -> Result:
        """Wait for a task."""
        result: Any = future.result()
        self._unfinished.remove(future)
        if not self.share_memory:
            result, caught = result
            for warning in caught:
                warnings.warn(warning, stacklevel=2)
        return cast(Result, result)

    def map(self, task: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
        """Yield each item with its result, in order, taking items only a little ahead."""
        ahead = self.count + 2 if self.share_memory else _REMOTE_TASKS
        waiting: deque[tuple[Item, Future[Result]]] = deque()
        for item in items:
            waiting.append((item, self.submit(task, item)))
            if len(waiting) >= ahead:
                yield waiting[0][0], self.result(waiting.popleft()[1])
        while waiting:
            yield waiting[0][0], self.result(waiting.popleft()[1])
