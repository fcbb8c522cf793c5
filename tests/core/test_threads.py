import threading

import pytest

from ggufsmith.core.threads import parallel_map, use_threads


@pytest.mark.parametrize("count", [1, 2, 7])
def test_nested_maps_keep_their_order(count):
    with use_threads(count):
        table = parallel_map(lambda i: parallel_map(lambda j: (i, j), range(9)), range(20))
    assert table == [[(i, j) for j in range(9)] for i in range(20)]


def test_idle_threads_join_an_inner_map():
    meeting = threading.Barrier(4, timeout=20)
    with use_threads(4):
        places = parallel_map(lambda n: parallel_map(lambda _: meeting.wait(), range(n)), [4, 0])
    assert sorted(places[0]) == [0, 1, 2, 3]


def test_the_first_failure_is_raised_and_no_thread_outlives_the_block():
    def fail_from_five(item):
        if item >= 5:
            raise ValueError(item)

    before = threading.active_count()
    with pytest.raises(ValueError, match=r"^5$"), use_threads(4):
        parallel_map(fail_from_five, range(1000))
    assert threading.active_count() == before
