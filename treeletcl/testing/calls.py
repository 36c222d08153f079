"""Recording the calls of a test, and those that they lead to in the user's class."""

import contextlib
import functools
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from treeletcl.cache.eviction import Candidates
from treeletcl.errors import PoolError
from treeletcl.pool import Upload

PATIENCE_SECONDS = ContextVar("PATIENCE_SECONDS", default=5.0)
"""How long one call of the user's code may take before it counts as endless."""

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Checked")


class Endless(AssertionError):
    """A call of the user's code did not return."""


class Stuck(Endless):
    """The same on a thread, which cannot be stopped. A replay would leave one more behind."""


class InjectedFailure(BaseException):
    """Raised in place of a command or a read. Like Ctrl-C, it is no `Exception`."""


@dataclass
class Call:
    """A call of a `Checked` method, and descriptions of the calls of the user's class that it `reached`."""

    method: Callable[..., Any]
    arguments: dict[str, Any]
    reached: list[str] = field(default_factory=list)
    raised: type[Exception] | None = None

    @property
    def was_refused(self) -> bool:
        """Whether the user's class raised a `PoolError`."""
        return self.raised is not None and issubclass(self.raised, PoolError)

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each parameter that has one."""
        parameters = _signature(self.method).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}


def recorded(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """Make a method a step: record its call, and `check` after it. An error gets all steps as `calls`."""

    @functools.wraps(method)
    def step(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._is_in_step:
            return method(self, *args, **kwargs)
        is_first = method.__name__ == "__init__"
        if is_first:
            self.calls, self.cleanup = [], contextlib.ExitStack()
        arguments = _signature(method).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        self.calls.append(Call(type(self) if is_first else step, arguments))
        self._is_in_step = True
        try:
            result = method(self, *args, **kwargs)
            self.check()
            return result
        except Exception as error:
            vars(error)["calls"] = self.calls
            self.close()
            raise
        finally:
            self._is_in_step = False

    return step


def steps_to(fault: Exception) -> list[Call]:
    """Return the calls that led to an error in a step. `finish` is left to the end of a with block."""
    return [call for call in vars(fault).get("calls", ()) if call.method.__name__ != "finish"]


class Checked:
    """Something under test, beside a model of it. Its steps take plain values, so they print as a script.

    A step ignores slots or pages that are invalid for it, so a script still runs with any steps left out.
    """

    calls: list[Call]
    cleanup: contextlib.ExitStack
    slowest_seconds = 0.0
    """The most CPU time that one watched call has taken."""
    _is_in_step = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.finish()
        self.close()

    def check(self) -> None:
        """Assert what holds after every step."""

    @recorded
    def finish(self) -> None:
        """Make the checks that were deferred while work was in flight."""

    def close(self) -> None:
        self.cleanup.close()

    def narrow(self, **arguments: object) -> None:
        """Replace the current step's recorded arguments by those that it really used."""
        self.calls[-1].arguments.update(arguments)

    def watched(self, name: str, call: Callable[..., R], *args: object) -> R:
        """Call the user's code under a time limit, and note that the current step reached it."""
        reached, started = self.calls[-1].reached, time.thread_time()
        reached.append(f"{name}({', '.join(map(brief, args))})")
        try:
            with _time_limit(reached[-1]):
                result = call(*args)
        except Exception as error:
            self.calls[-1].raised = type(error)
            reached[-1] += f" raised {type(error).__name__}"
            raise
        finally:
            self.slowest_seconds = max(self.slowest_seconds, time.thread_time() - started)
        if isinstance(result, int | np.integer | np.ndarray | list | range):
            reached[-1] += f" -> {brief(result)}"
        return result


class Spy:
    """A proxy for a user's object, which passes the calls of some methods through `Checked.watched`."""

    def __init__(self, checked: Checked, target: object, *methods: str) -> None:
        self._target = target
        for name in filter(functools.partial(hasattr, target), methods):
            label = f"{type(target).__name__}.{name}"
            setattr(self, name, functools.partial(checked.watched, label, getattr(target, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The pool asks `isinstance` about built-in classes, from which the user's may derive."""
        return type(self._target)


def brief(value: object) -> str:
    """Describe an argument or a result in a few words."""
    if isinstance(value, Upload):
        names = ", ".join(stream.name for stream in value.streams)
        return f"slots {brief(value.slots)} of {names}"
    if isinstance(value, Candidates):
        return f"slots {brief(value.slots)}, pages {brief(value.pages)}"
    if isinstance(value, list | range) or (isinstance(value, np.ndarray) and value.ndim):
        if len(value) <= 6:
            return f"[{', '.join(map(brief, value))}]"
        return f"[{value[0]}, {value[1]}, ..., {value[-1]}: {len(value)} in all]"
    return str(value) if isinstance(value, int | float | np.generic | slice) else type(value).__name__


_signature = functools.cache(inspect.signature)


@contextlib.contextmanager
def _time_limit(call: str) -> Iterator[None]:
    """The limit is on CPU time, so neither a busy machine nor a debugger trips it. It needs Unix signals."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise Endless(f"{call} did not return")

    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_SECONDS.get())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
