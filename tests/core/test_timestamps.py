import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.timestamps import MAX_BURST_INTERVALS, TimestampChecker, check_timestamp

UNIX_NS = 1_800_000_000 * 10**9
NS_PER_UNIT = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3}


def check_stream(timestamps):
    checker = TimestampChecker()
    return [checker.check(timestamp) for timestamp in timestamps]


@pytest.mark.parametrize("value", [np.nan, np.inf, 2**63, "1", None, 0.5, 1_800_000_000.25])
def test_check_timestamp_refuses_non_integers(value):
    with pytest.raises(InputError, match="now_ns must be an integer number of nanoseconds"):
        check_timestamp(value, "now_ns")


@pytest.mark.parametrize("unit", NS_PER_UNIT)
@pytest.mark.parametrize("start_ns", [0, 86_400 * 10**9, UNIX_NS])
@pytest.mark.parametrize("fps", [1, 5, 60, 240])
def test_timestamp_checker_names_wrong_unit(unit, start_ns, fps):
    timestamps = [(start_ns + index * 10**9 // fps) // NS_PER_UNIT[unit] for index in range(2 * fps + 1)]
    with pytest.raises(InputError, match=f"must be in nanoseconds.* in {unit}"):
        check_stream(timestamps)


def test_timestamp_checker_refuses_unix_microseconds_at_second_frame():
    with pytest.raises(InputError, match="microseconds"):
        check_stream([UNIX_NS // 1000, UNIX_NS // 1000 + 200_000])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.sampled_from([0, 1_800_000_000, 1_800_000_000_000, 1_800_000_000_000_000, UNIX_NS]),
    st.integers(4_000_000, 10**10),
    st.integers(-1000, 1_000_000),
)
def test_timestamp_checker_accepts_nanoseconds_with_near_duplicates(start_ns, interval_ns, offset_ns):
    timestamps = [start_ns]
    timestamps += [start_ns + index * interval_ns + offset for index in range(1, 12) for offset in (0, offset_ns)]
    assert check_stream(timestamps) == timestamps


def test_timestamp_checker_accepts_burst_and_initial_near_duplicate():
    timestamps = [0, 1000, *range(10**8, 10**9 + 1, 10**8)]
    timestamps += [10**9 + 1000 * index for index in range(1, MAX_BURST_INTERVALS + 1)]
    assert check_stream(timestamps) == timestamps
