"""The directory of a resumable experiment, and the execution of its runs in processes that may share one GPU."""

import json
import multiprocessing
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.process import configure_allocator, set_environment_defaults
from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.storage import stage_new_directory, stage_new_file

FORMAT_VERSION = 1
SETTINGS_FILE = "experiment.json"
MAX_WORKERS = 256

Scores = dict[str, Any]


class ExperimentResults:
    """An experiment's directory: its settings, a directory per run, and the scores of each finished run."""

    def __init__(self, directory: str | Path, **settings: Any) -> None:
        """Create `directory`, or reopen it if it was created with the same `settings`."""
        self.directory = Path(directory)
        settings_path = self.directory / SETTINGS_FILE
        text = json.dumps({"format_version": FORMAT_VERSION} | settings, indent=1, default=str)
        if not settings_path.exists():
            with stage_new_directory(directory) as staging:
                (staging / SETTINGS_FILE).write_text(text)
        elif settings_path.read_text() != text:
            raise InputError(
                f"{directory}: was started with other settings (see {SETTINGS_FILE}); choose another directory"
            )

    def has_scores(self, name: str) -> bool:
        """Tell whether the run `name` has finished."""
        return self._get_scores_path(name).exists()

    def start_run(self, name: str) -> Path:
        """Log the start of the run `name`, and return its directory, which may hold an interrupted attempt."""
        log_info(f"Running {name}")
        return self.directory / "runs" / name

    def write_scores(self, name: str, scores: Scores) -> None:
        """Store the scores of the run `name`, which marks it as finished."""
        with stage_new_file(self._get_scores_path(name)) as staging:
            staging.write_text(json.dumps({"format_version": FORMAT_VERSION} | scores, indent=1))

    def read_scores(self, name: str) -> Scores:
        """Read the scores of the finished run `name`."""
        path = self._get_scores_path(name)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path}: damaged ({error}); delete it to run it again") from error

    def write_table(self, rows: dict[str, list[Scores]], columns: dict[str, str]) -> str:
        """Write and return `table.md`: the mean and range of each row's runs. `columns` maps score keys to headings."""
        lines = [["", "Runs", *columns.values()], ["---"] * (len(columns) + 2)]
        for name, runs in rows.items():
            cells = [_format_mean_and_range([scores[key] for scores in runs]) for key in columns]
            lines.append([_escape_markdown(name), str(len(runs)), *cells])
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        (self.directory / "table.md").write_text(table, "utf-8")
        return table

    def _get_scores_path(self, name: str) -> Path:
        return self.directory / "scores" / f"{name}.json"


def _escape_markdown(text: str) -> str:
    """Escape `text` so that it is rendered literally, within one table cell."""
    return re.sub(r"[\\|<>&\[\]`*]", r"\\\g<0>", " ".join(text.splitlines()))


def _format_mean_and_range(values: Sequence[float | None]) -> str:
    numbers = [value for value in values if value is not None]
    if not numbers:
        return "n/a"
    value_range = f" ({min(numbers):.2f} to {max(numbers):.2f})" if len(numbers) > 1 else ""
    return f"{np.mean(numbers):.2f}{value_range}"


def split_into_shards[T](items: Sequence[T], workers: int) -> list[Sequence[T]]:
    """Distribute `items` round-robin over at most `workers` shards, none of which is empty."""
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {workers}")
    return [items[offset::workers] for offset in range(min(workers, len(items)))]


def run_jobs[T](function: Callable[..., T], jobs: Iterable[Sequence[Any]], workers: int) -> list[T]:
    """Call `function` with each job's arguments. One worker is this process; with more, everything must pickle."""
    if workers == 1:
        return [function(*arguments) for arguments in jobs]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _initialise_worker) as pool:
        try:
            futures = [pool.submit(function, *arguments) for arguments in jobs]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)


def _initialise_worker() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers may share a GPU.
    set_environment_defaults()
    configure_allocator()
