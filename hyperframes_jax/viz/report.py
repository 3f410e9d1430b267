"""Self-contained HTML reports with embedded videos, images and scores, and the label-efficiency chart."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from matplotlib.figure import Figure

from hyperframes_jax.core.storage import stage_file
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.viz.tables import (
    BASELINES,
    METRICS,
    MISSING_SCORE,
    SEMANTIC_METRIC,
    MetricDescription,
    ScoresByMethod,
    format_score,
    get_method_label,
)

_MEDIA_STYLE = 'style="max-width: 100%"'
"""An inline style, because a notebook does not load `report.css`."""


def write_report(
    path: str | Path, title: str, paragraphs: Sequence[str], videos: Mapping[str, str | Path], scores: ScoresByMethod
) -> None:
    """Write an HTML report. `videos` maps captions to MP4 files, and `scores` has the model first. Text is escaped."""
    fragments = [f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs]
    fragments += [render_video_figure(Path(video_path), caption) for caption, video_path in videos.items()]
    if scores:
        fragments += _render_score_section(scores)
    with stage_file(path) as temporary_path:
        temporary_path.write_text(render_page("hyperframes", title, fragments), "utf-8")


def render_page(brand: str, title: str, fragments: Iterable[str]) -> str:
    """Return an HTML document with the plain-text headings `brand` and `title`, followed by the HTML `fragments`."""
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{escape(title)}</title><link rel="icon" href="data:,">',
        f"<style>{(files('hyperframes_jax.viz') / 'report.css').read_text('utf-8')}</style>",
        f'<main><div class="brand">{escape(brand)}</div><h1>{escape(title)}</h1>',
    ]
    return "\n".join([*head, *fragments, "</main></html>"])


def render_video_figure(path: Path, caption: str) -> str:
    """Return an HTML figure that embeds the MP4 file `path`."""
    url = _to_data_url("video/mp4", path.read_bytes())
    return _render_figure(
        f'<video controls autoplay muted loop playsinline {_MEDIA_STYLE} src="{url}"></video>', caption
    )


def render_image_figure(image: Image, caption: str, image_format: Literal["png", "jpeg"] = "png") -> str:
    """Return an HTML figure that embeds the RGB `image` in `image_format`."""
    _, encoded_image = cv2.imencode(f".{image_format}", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    url = _to_data_url(f"image/{image_format}", encoded_image.tobytes())
    return _render_figure(f'<img alt="{escape(caption)}" {_MEDIA_STYLE} src="{url}">', caption)


def _to_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_figure(content_html: str, caption: str) -> str:
    return f"<figure>{content_html}<figcaption>{escape(caption)}</figcaption></figure>"


def render_score_table(scores: ScoresByMethod) -> Iterator[str]:
    """Yield the HTML of a table with one row per method, in which the best score of each column is marked."""
    metrics = _list_reported_metrics(scores)
    yield '<div class="scroll"><table><thead><tr><th></th>'
    for metric in metrics:
        yield f'<th scope="col">{metric.label}&nbsp;{metric.arrow}</th>'
    yield "</tr></thead><tbody>"
    for row, (name, method_scores) in enumerate(scores.items()):
        yield "<tr>" if row else '<tr class="lead">'
        yield f'<th scope="row">{escape(get_method_label(name))}</th>'
        for metric in metrics:
            text = format_score(method_scores.get(metric.key))
            yield f'<td class="best">{text}</td>' if text == _format_best_score(metric, scores) else f"<td>{text}</td>"
        yield "</tr>"
    yield "</tbody></table></div>"


def _list_reported_metrics(scores: ScoresByMethod) -> list[MetricDescription]:
    metrics = [metric for metric in METRICS if any(metric.key in values for values in scores.values())]
    if any(values.get(SEMANTIC_METRIC.key) is not None for values in scores.values()):
        metrics.append(SEMANTIC_METRIC)
    return metrics


def _format_best_score(metric: MetricDescription, scores: ScoresByMethod) -> str | None:
    candidates = [values[metric.key] for values in scores.values() if values.get(metric.key) is not None]
    if not candidates:
        return None
    return format_score(max(candidates) if metric.higher_is_better else min(candidates))


def _render_score_section(scores: ScoresByMethod) -> Iterator[str]:
    yield "<h2>Scores</h2>"
    yield from render_score_table(scores)
    yield f'<p class="note">↑ higher is better; ↓ lower is better; {MISSING_SCORE}: nothing to score. '
    yield "The best of each column is coloured.</p>"
    yield from _render_glossary(
        "Metrics", [(metric.label, metric.description) for metric in _list_reported_metrics(scores)]
    )
    yield from _render_glossary("Baselines", [BASELINES[name] for name in scores if name in BASELINES])


def _render_glossary(heading: str, entries: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield a definition list of `entries`, or nothing if there are none."""
    if entries:
        items = "".join(
            f"<div><dt>{escape(term)}</dt><dd>{escape(definition)}</dd></div>" for term, definition in entries
        )
        yield f"<h2>{heading}</h2><dl>{items}</dl>"


def draw_label_efficiency_curve(
    path: Path, seed_scores: Mapping[tuple[str, int], Sequence[float]], supervised_score: float | None
) -> None:
    """Write a chart of the mean and range of `seed_scores`, whose keys are a run type and a labelled object count."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Labelled objects", ylabel="Semantic mIoU (mean and range of the seeds)")
    for curve_name in dict.fromkeys(run_type for run_type, _ in seed_scores):
        object_counts = sorted(count for run_type, count in seed_scores if run_type == curve_name)
        point_scores = [seed_scores[curve_name, count] for count in object_counts]
        minima, means, maxima = np.array(
            [(np.min(values), np.mean(values), np.max(values)) for values in point_scores]
        ).T
        errors = np.abs([means - minima, maxima - means])
        axes.errorbar(object_counts, means, errors, marker="o", capsize=3, label=curve_name)
    if supervised_score is not None:
        axes.axhline(supervised_score, color="0.3", linestyle="--", label="fully supervised")
    axes.set_xticks(sorted({count for _, count in seed_scores}))
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
