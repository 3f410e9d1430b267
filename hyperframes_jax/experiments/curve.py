"""The label-efficiency curve: semantic mIoU against the number of labelled objects."""

import shutil
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.encoded_clips import EncodedClipScorer
from hyperframes_jax.experiments.runner import ExperimentResults, Scores, run_jobs, split_into_shards
from hyperframes_jax.finetuning.config import FinetuneConfig
from hyperframes_jax.finetuning.fitting import InitialModel, fit_classes
from hyperframes_jax.finetuning.objects import LabelledObject, find_objects, lift_objects, select_objects
from hyperframes_jax.finetuning.samples import FrameSample, make_frame_samples, select_frames
from hyperframes_jax.geometry.boxes import Box2D
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.labels import project_box_bounds
from hyperframes_jax.training.preparation import prepare
from hyperframes_jax.training.pretraining import pretrain
from hyperframes_jax.viz.report import draw_label_efficiency_curve

BOXES_3D = "3D boxes"
BOXES_2D = "2D boxes"
LIFTED_BOXES_2D = "lifted 2D boxes"
FROM_SCRATCH = "from scratch"
SUPERVISED = "fully supervised"
COLUMNS = {
    "semantic_miou": "Semantic mIoU",
    "semantic_miou_clear": "On clear objects",
    "mover_f1": "Mover F1",
    "motion_error": "Motion error",
}
SUPERVISED_LEARNING_RATE = 1e-3
SUPERVISED_CHECKPOINT_INTERVAL = 250


class CurvePoint(NamedTuple):
    """One run of the experiment."""

    method: str
    object_count: int | None
    """The label budget; None for all objects."""
    seed: int = 0

    @property
    def name(self) -> str:
        """The name of the run's directory and of its scores file."""
        budget = "all" if self.object_count is None else self.object_count
        return f"{self.method} {budget} seed{self.seed}".replace(" ", "-")


def run_label_curve(
    model: str | Path,
    train: Sequence[Clip],
    test: Sequence[Clip],
    out: str | Path,
    objects: Sequence[int] = (10, 40),
    seeds: int = 3,
    supervised_steps: int = 1500,
    config: FinetuneConfig = FinetuneConfig(),  # noqa: B008
    workers: int = 1,
) -> str:
    """Write `curve.png` and `table.md` into `out`, and return the table. A second call resumes the experiment.

    Each budget in `objects` is run with 3D boxes, from `model` and from scratch, and all objects are run from `model`.
    The largest budget is also run with one 2D box per object, and with lifted 2D boxes if every training clip has
    scans. The supervised baseline trains `model` on all labels, unless `supervised_steps` is 0.
    """
    require_distinct_names([*train, *test])
    for clip in (*train, *test):
        clip.require(labels=True)
    if not (train and test and objects) or min(*objects, seeds) < 1 or supervised_steps < 0:
        raise InputError("a curve needs training clips, test clips, and budgets and seeds of 1 or more")
    total_objects = len(find_objects(train, SavedModel.load(model).settings.model.grid, "3d"))
    if not total_objects:
        raise InputError(f"{train[0].path}: no labelled object is in view on the model's grid")

    train_paths = [clip.path.resolve() for clip in train]
    test_paths = [clip.path.resolve() for clip in test]
    results = ExperimentResults(
        out, model=model, clips=[train_paths, test_paths], config=config, supervised_steps=supervised_steps
    )
    has_scans = all(len(clip.scanned) > 0 for clip in train)
    points = _list_points(sorted(set(objects)), seeds, has_scans, has_supervised_baseline=supervised_steps > 0)
    pending_points = [point for point in points if not results.has_scores(point.name)]
    jobs = [
        (results, shard, str(model), train_paths, test_paths, config, supervised_steps)
        for shard in split_into_shards(pending_points, workers)
    ]
    run_jobs(_run_points, jobs, workers)
    return _write_summary(results, points, total_objects)


def _list_points(
    budgets: list[int], seed_count: int, has_scans: bool, has_supervised_baseline: bool
) -> list[CurvePoint]:
    conditions = [(BOXES_3D, budget) for budget in (*budgets, None)]
    conditions.append((BOXES_2D, budgets[-1]))
    if has_scans:
        conditions.append((LIFTED_BOXES_2D, budgets[-1]))
    conditions += [(FROM_SCRATCH, budget) for budget in budgets]
    points = [CurvePoint(BOXES_3D, 0)]
    points += [CurvePoint(method, budget, seed) for method, budget in conditions for seed in range(seed_count)]
    if has_supervised_baseline:
        points.append(CurvePoint(SUPERVISED, None))
    return points


def _write_summary(results: ExperimentResults, points: Sequence[CurvePoint], total_objects: int) -> str:
    runs_by_condition = defaultdict(list)
    for point in points:
        object_count = total_objects if point.object_count is None else point.object_count
        runs_by_condition[point.method, object_count].append(results.read_scores(point.name))
    mious = {key: [scores["semantic_miou"] or 0 for scores in runs] for key, runs in runs_by_condition.items()}
    supervised_miou = mious.pop((SUPERVISED, total_objects), [None])[0]
    draw_label_efficiency_curve(results.directory / "curve.png", mious, supervised_miou)
    rows = {f"{method}, {count} objects": runs for (method, count), runs in runs_by_condition.items()}
    return results.write_table(rows, COLUMNS)


def _run_points(
    results: ExperimentResults,
    points: Sequence[CurvePoint],
    model: str,
    train_paths: Sequence[Path],
    test_paths: Sequence[Path],
    config: FinetuneConfig,
    supervised_steps: int,
) -> None:
    runner = _CurveRunner(model, [*map(Clip.open, train_paths)], [*map(Clip.open, test_paths)], config)
    for point in points:
        run_directory = results.start_run(point.name)
        if point.method == SUPERVISED:
            scores = runner.run_supervised(supervised_steps, run_directory)
        else:
            scores = runner.run_few_shot(point.method, point.object_count, point.seed, run_directory)
        results.write_scores(point.name, scores)


class _CurveRunner:
    """Runs the points of one worker. They share the training clips' frame samples and the encoded test clips."""

    def __init__(
        self, model: str, train_clips: Sequence[Clip], test_clips: Sequence[Clip], config: FinetuneConfig
    ) -> None:
        self._model = InitialModel.load(model)
        self._train_clips = train_clips
        self._test_clips = test_clips
        self._config = config
        self._objects = find_objects(train_clips, self._model.settings.model.grid, "3d")

    @cached_property
    def _encoder(self) -> Encoder:
        return self._model.load_encoder()

    @cached_property
    def _scorer(self) -> EncodedClipScorer:
        return EncodedClipScorer(self._test_clips, self._encoder)

    @cached_property
    def _samples(self) -> list[FrameSample]:
        frames = select_frames(select_objects(self._objects, None, 0), self._config.frames)
        return make_frame_samples(self._model.settings.model, self._encoder, frames)

    def run_few_shot(self, method: str, object_count: int | None, seed: int, run_directory: Path) -> Scores:
        """Fine-tune on `object_count` objects by `method`, and return the test scores."""
        if object_count == 0:
            return self._scorer.score_model(str(self._model.name))
        sampled_frames = {(sample.clip, sample.frame) for sample in self._samples}
        candidates = [obj for obj in self._objects if (obj.clip, obj.anchor_frame) in sampled_frames]
        objects = select_objects(candidates, object_count, seed)
        if method in (BOXES_2D, LIFTED_BOXES_2D):
            objects = [replace_with_2d_box(obj, sampled_frames) for obj in objects]
        if method == LIFTED_BOXES_2D:
            objects = lift_objects(objects, self._config.lifter)
        model = InitialModel(self._model.settings) if method == FROM_SCRATCH else self._model
        config = replace(self._config, objects=object_count, seed=seed)
        return self._finetune_and_score(model, objects, run_directory, config)

    def run_supervised(self, steps: int, run_directory: Path) -> Scores:
        """Train all weights on the labels teacher's targets, then the classes on every object, and return scores."""
        model_config = self._model.settings.model
        teacher = TeacherConfig(model_config.grid, model_config.horizon, sensor="labels")
        prepare(self._train_clips, run_directory / "dataset", self._encoder, teacher, check=False)
        pretrain(
            run_directory / "dataset",
            run_directory / "maps",
            init=self._model.name,
            resume=True,
            steps=steps,
            learning_rate=SUPERVISED_LEARNING_RATE,
            checkpoint_every=SUPERVISED_CHECKPOINT_INTERVAL,
            preview_frames=0,
        )
        model = InitialModel.load(run_directory / "maps")
        config = replace(self._config, complete=True, steps=2 * self._config.steps)
        objects = select_objects(self._objects, None, 0)
        return self._finetune_and_score(model, objects, run_directory / "classes", config)

    def _finetune_and_score(
        self, model: InitialModel, objects: Sequence[LabelledObject], run_directory: Path, config: FinetuneConfig
    ) -> Scores:
        shutil.rmtree(run_directory, ignore_errors=True)  # Fine-tuning cannot resume an interrupted attempt.
        return self._scorer.score_model(fit_classes(model, self._samples, objects, run_directory, config))


def replace_with_2d_box(obj: LabelledObject, sampled_frames: Container[tuple[Clip, int]]) -> LabelledObject:
    """Replace the 3D boxes of `obj` with the one 2D box that a user would draw, in the best frame and camera.

    The criteria are, in order: in the image, in `sampled_frames`, not truncated, least occluded, and largest.
    """
    candidates = []
    for frame, box in obj.boxes.items():
        for camera_index, camera in enumerate(obj.clip.cameras):
            corners = project_box_bounds(box, camera.to_pinhole()).reshape(2, 2)
            clipped = corners.clip(-0.5, (camera.width - 0.5, camera.height - 0.5))
            box_2d = Box2D(obj.track, obj.class_name, tuple(clipped.ravel().tolist()), box.occlusion, camera_index)
            area = np.diff(clipped, axis=0).prod()
            priority = (area > 0, (obj.clip, frame) in sampled_frames, (clipped == corners).all(), -box.occlusion, area)
            candidates.append((priority, frame, box_2d))
    _, frame, box_2d = max(candidates, key=lambda candidate: candidate[0])
    return replace(obj, boxes={}, anchor_frame=frame, box_2d=box_2d)
