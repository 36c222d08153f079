import signal
import time

import pytest

from treeletcl.process.threads import in_parallel, in_parts, run_all


def test_parts_cover_the_range_once():
    covered = []
    in_parts(lambda part: covered.extend(range(1001)[part]), 1001, 10)
    assert sorted(covered) == list(range(1001))


def test_results_keep_their_order_and_maps_may_nest():
    def total(count):
        return sum(in_parallel(abs, range(count)))

    assert list(in_parallel(total, range(40))) == [sum(range(count)) for count in range(40)]


def test_a_map_reads_only_a_few_items_ahead():
    items = iter(range(100))
    assert next(in_parallel(abs, items, ahead=3)) == 0
    assert next(items) == 4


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
