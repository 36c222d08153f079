"""What the machines share: a fixed tour before the random search, ways to pick slots, and the report."""

import sys
import unittest
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test

from treeletcl.pool.slots import Slots
from treeletcl.testing.calls import Checked, steps_to
from treeletcl.testing.scripts import script
from treeletcl.testing.shrinking import shrink

C = TypeVar("C", bound=Checked)

PATTERNS = (
    "first",
    "last",
    "run",
    "every other",
    "spread",
    "widening",
    "lengthening",
    "clusters",
    "random",
    "shuffled",
)


def thresholds(most: int) -> list[int]:
    """Return the counts up to `most` at which code tends to take another path, in order.

    They are all counts up to 70, powers of two and their neighbours, round numbers, and `most` itself.
    """
    counts = {*range(1, 71), 96, 100, 101, 192, 200, 500, 1000, 1001, 10_000, most}
    counts |= {(1 << bits) + step for bits in range(6, 33) for step in (-1, 0, 1)}
    return sorted(count for count in counts if 0 < count <= most)


def sizes(most: int) -> st.SearchStrategy[int]:
    """Mostly small numbers, so that steps meet in the same slots; else thresholds, or any up to `most`."""
    return st.integers(1, min(most, 20)) | st.sampled_from(thresholds(most)) | st.integers(1, most)


class Pick(NamedTuple):
    """A way to choose among the slots or pages that are valid for a step. Any pick is valid in any state."""

    pattern: str
    most: int
    seed: int = 0

    def of(self, among: Slots) -> Slots:
        positions = self._positions(len(among), min(self.most, len(among)))
        return among[positions[positions < len(among)]]

    def _positions(self, size: int, count: int) -> Slots:
        steps = np.arange(count)
        match self.pattern:
            case "first":
                return steps
            case "last":
                return steps + size - count
            case "run":
                return steps + self.seed % (size - count + 1)
            case "every other":
                return 2 * steps + self.seed % 2
            case "spread":
                return steps * (size - 1) // max(count - 1, 1)
            case "widening":  # Gaps of 0, 1, 2, 3...
                return steps.cumsum()
            case "lengthening":  # Runs of 1, 2, 3...
                return steps + steps.cumsum().searchsorted(steps, "right") - 1
        random = np.random.default_rng(self.seed)
        if self.pattern == "clusters":
            gaps: Slots = np.where(random.random(count) < 0.7, 0, random.integers(1, 11, count)).cumsum()
            return steps + gaps
        positions: Slots = random.choice(size, count, replace=False)
        return positions if self.pattern == "shuffled" else np.sort(positions)


SEEDS = st.integers(0, 2**16)
PICKS = st.builds(Pick, st.sampled_from(PATTERNS), sizes(1100), SEEDS)


class Machine(RuleBasedStateMachine, Generic[C]):
    """Rules choose the arguments, and the steps of `checked` make the calls and check them."""

    checked: C
    steps: ClassVar[int] = 20
    parts: ClassVar[list[type["Machine[Any]"]]] = []
    """Machines that try one of the user's classes alone. They run first, since their scripts are simplest."""

    def __init__(self) -> None:
        super().__init__()
        self._outer_exception = sys.exception()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        class TestCase(unittest.TestCase):
            settings = settings(
                deadline=None,
                stateful_step_count=cls.steps,
                report_multiple_bugs=False,
                suppress_health_check=list(HealthCheck),
            )

            def runTest(self) -> None:
                cls.run(self.settings)

        cls.TestCase = TestCase  # type: ignore[assignment]

    def teardown(self) -> None:
        if hasattr(self, "checked"):
            # After a fault, skip the final checks: their errors would hide it.
            self.checked.__exit__(None if sys.exception() is self._outer_exception else Exception)

    @classmethod
    def having(cls, **attributes: object) -> type[Self]:
        """Return a subclass with some class attributes. Functions among them don't become methods."""
        static = {name: staticmethod(each) if callable(each) else each for name, each in attributes.items()}
        return type(cls.__name__.removesuffix("Machine"), (cls,), static)

    def tour(self) -> Iterator[None]:
        """Visit the states that random search may miss, small ones first. Yield when done with `checked`."""
        yield from ()

    @classmethod
    def run(cls, chosen: settings) -> None:
        """Take the tour, and then search. A fault is raised with a script, in its notes and as `script`."""
        try:
            for machine in [*cls.parts, cls]:
                guide = machine()
                for _ in guide.tour():
                    guide.teardown()
            for machine in [*cls.parts, cls]:
                phases = [phase for phase in chosen.phases if phase in (Phase.reuse, Phase.generate)]
                run_state_machine_as_test(machine, settings=settings(chosen, phases=phases))
            return
        except Exception as error:
            fault = error
        while not steps_to(fault) and isinstance(fault, ExceptionGroup):  # Hypothesis: it's flaky.
            fault = fault.exceptions[0]
        if steps_to(fault):
            fault = shrink(fault)
            text = vars(fault)["script"] = script(steps_to(fault))
            del vars(fault)["calls"]
            fault.__notes__ = [f"# This script shows the fault.\n{text}"]
        raise fault

    @classmethod
    def fuzz(cls, examples: int) -> None:
        """`run` with so many random examples."""
        cls.run(settings(cls.TestCase.settings, max_examples=examples))
