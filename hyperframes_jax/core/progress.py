"""Progress on standard error: a bar on a terminal, and a periodic line in a log."""

import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_S = 20.0

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log_info(message: str) -> None:
    """Print `message` on standard error, above any progress bar."""
    _console.print(message)


@contextmanager
def track_progress(title: str, total: int, done: int = 0) -> Generator[Callable[[int, str], None]]:
    """Yield a function that takes the number of completed items, out of `total`, and a note to show beside it."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        disable=not _console.is_terminal,
        refresh_per_second=2,
    )
    task = bar.add_task(title, total=total, completed=done, note="")
    start_s = last_log_s = time.monotonic()

    def update_progress(completed: int, note: str) -> None:
        nonlocal last_log_s
        bar.update(task, completed=completed, note=note)
        now_s = time.monotonic()
        if bar.disable and (now_s - last_log_s > LOG_INTERVAL_S or completed == total):
            elapsed = timedelta(seconds=round(now_s - start_s))
            log_info(f"{title} {completed}/{total} after {elapsed} {note}".rstrip())
            last_log_s = now_s

    with bar:
        yield update_progress
