"""The display names and descriptions of metrics and baselines, and their tables for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

ScoresByMethod = Mapping[str, Mapping[str, Any]]
"""The metrics of `"model"` and of each baseline, as `evaluate --json` prints them."""


class MetricDescription(NamedTuple):
    """How the score under `key` is presented."""

    key: str
    label: str
    higher_is_better: bool
    description: str

    @property
    def arrow(self) -> str:
        """The direction in which the score is better."""
        return "↑" if self.higher_is_better else "↓"


MOVER_F1 = MetricDescription(
    "mover_f1", "Mover F1", True, "Are the moving objects within 30 m found, and no others invented?"
)
MOTION_ERRORS = (
    MetricDescription(
        "motion_error", "Motion error", False, "Error of a detected mover's 1 s forecast, as a fraction of its travel."
    ),
    MetricDescription(
        "motion_error_with_misses", "Error with misses", False, "The same, with a missed mover held still."
    ),
)
METRICS = (
    MOVER_F1,
    *MOTION_ERRORS,
    MetricDescription(
        "moving_iou_0s", "IoU now", True, "Overlap of the predicted and the true cells that movers cover."
    ),
    MetricDescription("moving_iou_1s", "IoU 1\N{NO-BREAK SPACE}s", True, "That overlap, one second ahead."),
    MetricDescription("moving_iou_2s", "IoU 2\N{NO-BREAK SPACE}s", True, "That overlap, two seconds ahead."),
    MetricDescription(
        "obstacle_f1", "Obstacle F1", True, "Do standing obstacles lie within 0.6 m of where LiDAR finds them?"
    ),
    MetricDescription(
        "false_free_rate", "False free", False, "Fraction of occupied cells within 15 m that a planner may enter."
    ),
    MetricDescription(
        "blocked_share", "Free blocked", False, "Fraction of free ground within 15 m that a planner may not enter."
    ),
)
SEMANTIC_METRIC = MetricDescription(
    "semantic_miou", "Semantic mIoU", True, "Overlap of each class's footprints, parked objects too."
)
MOVER_METRICS = (
    MOVER_F1,
    MetricDescription("mover_recall", "Recall", True, "Fraction of true movers that are detected."),
    *MOTION_ERRORS,
    MetricDescription("position_jitter_m", "Position jitter m", False, "Change of a mover's position error per frame."),
    MetricDescription("motion_jitter_m", "Motion jitter m", False, "Change of its 1 s forecast's error per frame."),
    MetricDescription("flicker", "Flicker", False, "Rate of movers detected in only one of two consecutive frames."),
    MetricDescription("ghosts_per_minute", "Ghosts a\N{NO-BREAK SPACE}minute", False, "Rate of new false movers."),
)
BASELINES = {
    "frozen_present": ("Frozen present", "The same map and movers, but every mover stays where it is."),
    "own_velocity": ("Our own velocity", "The same map and movers, but every mover goes as the robot does."),
    "blank_images": ("Blank images", "The model with odometry and grey images: what it guesses without looking."),
    "all_obstacle": ("All obstacle", "Every cell is an obstacle, and nothing moves."),
}
"""The label and description of each baseline."""
MISSING_SCORE = "n/a"


def get_method_label(name: str) -> str:
    """Return the display name of the model or baseline `name`."""
    if name in BASELINES:
        return BASELINES[name][0]
    return "Model" if name == "model" else name


def format_score(value: float | None) -> str:
    """Format `value` with two decimals. None means that there was no ground truth to score against."""
    return MISSING_SCORE if value is None else f"{value:.2f}"


def make_score_tables(scores: ScoresByMethod) -> Iterator[Table]:
    """Yield a table per clip if there are several, the model's breakdowns, and then the pooled scores."""
    model_scores = scores["model"]
    clip_names = list(model_scores["clips"])
    if len(clip_names) > 1:
        for clip_name in clip_names:
            yield _make_method_table(clip_name, {name: metrics["clips"][clip_name] for name, metrics in scores.items()})
    if model_scores["tracks"]:
        yield _make_track_table(model_scores["tracks"])
    if model_scores["by_condition"]:
        yield _make_condition_table(model_scores["by_condition"])
    if model_scores["movers"] or model_scores["false_movers"]:
        yield _make_mover_group_table(model_scores)
    if model_scores.get("class_iou"):
        yield _make_class_table(model_scores)
    yield _make_method_table(clip_names[0] if len(clip_names) == 1 else "All clips", scores)


def make_detection_tables(scores: Mapping[str, Any]) -> Iterator[Table]:
    """Yield the average precision and recall tables of `scores`, the result of `evaluate_detections`."""
    precision = _make_table("Average precision ↑", "", "Level", "Objects", "IoU", "BEV", "3D", "Looser", "BEV", "3D")
    recall = _make_table("Recall", "", "Range m", "Objects", "Recall ↑", "False a scan", "BEV IoU ↑", "3D IoU ↑")
    for class_name, class_scores in scores["classes"].items():
        for difficulty, precisions in class_scores["ap"].items():
            cells = []
            for threshold in [key.removeprefix("bev@") for key in precisions if key.startswith("bev@")]:
                cells += [threshold, *(format_score(precisions[f"{view}@{threshold}"]) for view in ("bev", "3d"))]
            precision.add_row(Text(class_name), difficulty, str(precisions["objects"]), *cells)
        for range_band, band_scores in ({"all": class_scores} | class_scores["by_range"]).items():
            values = (band_scores["recall"], band_scores["false_alarms"], *band_scores.get("mean_iou", {}).values())
            recall.add_row(Text(class_name), range_band, str(band_scores["objects"]), *map(format_score, values))
        precision.add_section()
        recall.add_section()
    precision.caption = "As in KITTI's benchmark, 40 objects or fewer cannot reach 1."
    recall.caption = f"{scores['scans']} scans. {MISSING_SCORE}: nothing to score."
    yield precision
    yield recall


def _make_method_table(title: str, scores: ScoresByMethod) -> Table:
    table = _make_table(title, "", *_format_headers(METRICS))
    for name, metrics in scores.items():
        cells = (format_score(metrics[metric.key]) for metric in METRICS)
        table.add_row(Text(get_method_label(name)), *cells, style="bold" if name == "model" else None)
    model_scores = scores["model"]
    table.caption = (
        f"{model_scores['frames']} frames; {model_scores['matched']} of {model_scores['movers']} mover sightings "
        f"found, {model_scores['false_movers']} false. {MISSING_SCORE}: nothing to score."
    )
    return table


def _make_track_table(tracks: Sequence[Mapping[str, Any]]) -> Table:
    headers = ("Track", "Class", "Frames", "Range m", "Recall ↑", "Motion error ↓", "With misses ↓")
    table = _make_table("Each mover", "Clip", *headers)
    for track in tracks:
        attributes = (track["clip"], track["track"], track["class"], track["frames"], f"{track['range_m']:.0f}")
        score_cells = (format_score(track[key]) for key in ("recall", "motion_error", "motion_error_with_misses"))
        table.add_row(*(Text(str(value)) for value in attributes), *score_cells)
    return table


def _make_condition_table(scores_by_condition: Mapping[str, Mapping[str, Any]]) -> Table:
    table = _make_table("Each condition", "", "Frames", *_format_headers(METRICS))
    for name, metrics in scores_by_condition.items():
        table.add_row(Text(name), str(metrics["frames"]), *(format_score(metrics[metric.key]) for metric in METRICS))
    return table


def _make_mover_group_table(model_scores: Mapping[str, Any]) -> Table:
    scores_by_range = {f"{band}\N{NO-BREAK SPACE}m": metrics for band, metrics in model_scores["by_range"].items()}
    table = _make_table("Movers by kind, range and condition", "", "Seen", *_format_headers(MOVER_METRICS))
    for section in (model_scores["by_kind"], scores_by_range, model_scores["by_condition"], {"All": model_scores}):
        for name, metrics in section.items():
            cells = (format_score(metrics[metric.key]) if metric.key in metrics else "" for metric in MOVER_METRICS)
            table.add_row(Text(name), str(metrics["movers"]), *cells)
        table.add_section()
    table.caption = "Seen: sightings of true movers. A false mover has no kind."
    return table


def _make_class_table(model_scores: Mapping[str, Any]) -> Table:
    table = _make_table("Each class", "", "IoU ↑")
    for class_name, iou in model_scores["class_iou"].items():
        table.add_row(Text(class_name), format_score(iou))
    table.add_row(Text(SEMANTIC_METRIC.label), format_score(model_scores[SEMANTIC_METRIC.key]))
    return table


def _format_headers(metrics: Sequence[MetricDescription]) -> list[str]:
    """Return column headers with one word per line, so that the table fits a narrow terminal."""
    return ["\n".join((*metric.label.split(" "), metric.arrow)) for metric in metrics]


def _make_table(title: str, row_header: str, *headers: str) -> Table:
    """Return an empty table with the left-aligned column `row_header`, followed by right-aligned `headers`."""
    table = Table(
        row_header, title=Text(title, "bold"), title_justify="left", caption_justify="left", box=box.SIMPLE_HEAD
    )
    for header in headers:
        table.add_column(header, justify="right")
    return table
