import signal
import time

import pytest

from treeletcl.threads import in_parts, run_all


def test_parts_cover_the_range_once():
    covered = []
    in_parts(lambda part: covered.extend(range(1001)[part]), 1001, 10)
    assert sorted(covered) == list(range(1001))


def test_a_worker_s_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_all([lambda: 0, lambda: 1 / 0])


def test_ctrl_c_waits_for_the_workers():
    done = []

    def slow():
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)
        done.append(True)

    with pytest.raises(KeyboardInterrupt):
        run_all([lambda: time.sleep(0.02), slow])
    assert done
