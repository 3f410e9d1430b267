"""Validation of nanosecond timestamps. Imports no JAX.

A single integer does not reveal its unit: a nanosecond clock that starts at 0 passes the present Unix time in seconds
after 2 s, in milliseconds after 30 minutes and in microseconds after 21 days. The unit is therefore inferred from the
intervals between frames.
"""

from numbers import Real
from typing import Any, NamedTuple

from hyperframes_jax.core.errors import InputError

SECOND_NS = 10**9
MIN_INTERVAL_NS = 2_000_000
"""500 frames a second. A microsecond clock gives shorter intervals at any rate above 0.5 frames a second."""
MAX_BURST_INTERVALS = 8
"""A driver that stamps frames on arrival may give this many consecutive short intervals on a nanosecond clock."""
UNIX_TIME_RANGE_S = (1.2e9, 2.5e9)
"""The years 2008 to 2049."""

_NS_PER_UNIT = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3}
_MAX_FRAME_INTERVAL_NS = 2 * 10**9


def check_timestamp(timestamp_ns: Any, name: str = "timestamp_ns") -> int:
    """Return `timestamp_ns` as an int. Refuses NaN, fractions (such as float seconds) and values beyond int64."""
    message = f"{name} must be an integer number of nanoseconds, not {timestamp_ns!r}"
    if not isinstance(timestamp_ns, Real) or not -(2**63) < timestamp_ns < 2**63:
        raise InputError(message)
    if timestamp_ns % 1:
        raise InputError(f"{message}; if that is seconds, pass round(seconds * 1e9)")
    return int(timestamp_ns)


class IntervalCounts(NamedTuple):
    """Statistics of a stream's frame intervals. The fields are ints or JAX scalars, and start at 0."""

    short_count: Any = 0
    """Intervals below `MIN_INTERVAL_NS` since the last plausible one."""
    plausible_count: Any = 0
    """Intervals of at least `MIN_INTERVAL_NS`, up to `MAX_BURST_INTERVALS`."""

    def add_interval(self, interval_ns: Any) -> "IntervalCounts":
        """Count `interval_ns`, unless it is zero or negative."""
        too_short = interval_ns < MIN_INTERVAL_NS
        short_count = (self.short_count + (interval_ns > 0)) * too_short
        increment = (interval_ns >= MIN_INTERVAL_NS) & (self.plausible_count < MAX_BURST_INTERVALS)
        return IntervalCounts(short_count, self.plausible_count + increment)

    @property
    def excess_count(self) -> Any:
        """Positive if there are more short intervals than a burst on a nanosecond clock explains."""
        return self.short_count - self.plausible_count


class TimestampChecker:
    """Refuses a stream whose timestamps are in seconds, milliseconds or microseconds. Use one instance a stream.

    Unix time in such a unit is refused at the second distinct timestamp, and any other clock at the third.
    """

    def __init__(self, name: str = "timestamp_ns") -> None:
        self._name = name
        self._previous_ns: int | None = None
        self._counts = IntervalCounts()

    def check(self, timestamp_ns: Any) -> int:
        """Return the next frame's `timestamp_ns` as an int. One that is no newer than the previous is not counted."""
        timestamp_ns = check_timestamp(timestamp_ns, self._name)
        if self._previous_ns is None:
            self._previous_ns = timestamp_ns
        interval_ns = timestamp_ns - self._previous_ns
        if interval_ns <= 0:
            return timestamp_ns
        self._previous_ns = timestamp_ns
        self._counts = self._counts.add_interval(interval_ns)
        unix_unit = _find_unix_unit(timestamp_ns, interval_ns)
        if self._counts.excess_count > (0 if unix_unit else 1):
            unit = unix_unit or _estimate_unit(interval_ns)
            raise InputError(
                f"{self._name} must be in nanoseconds, but it advanced by only {interval_ns} to {timestamp_ns}, which "
                f"is over {10**9 // MIN_INTERVAL_NS} frames a second; it appears to be in {unit}, so multiply it by "
                f"{_NS_PER_UNIT[unit]:_}"
            )
        return timestamp_ns


def _find_unix_unit(timestamp: int, interval: int) -> str | None:
    """Return the unit in which `timestamp` is a Unix time and `interval` is a frame interval, if there is one."""
    for unit, ns_per_unit in _NS_PER_UNIT.items():
        is_unix_time = UNIX_TIME_RANGE_S[0] <= timestamp * ns_per_unit / 1e9 <= UNIX_TIME_RANGE_S[1]
        if is_unix_time and MIN_INTERVAL_NS <= interval * ns_per_unit <= _MAX_FRAME_INTERVAL_NS:
            return unit
    return None


def _estimate_unit(interval: int) -> str:
    """Return the coarsest unit in which the short `interval` is a frame interval."""
    return next(unit for unit, ns_per_unit in _NS_PER_UNIT.items() if interval * ns_per_unit <= _MAX_FRAME_INTERVAL_NS)
