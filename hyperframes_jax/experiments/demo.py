"""The demo: simulation, teaching, pretraining, fine-tuning, forecasting and closed-loop driving, with a report."""

from pathlib import Path

from hyperframes_jax.core.progress import log_info
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.evaluation.runs import evaluate_predictions, forecast_blank_images
from hyperframes_jax.evaluation.scoring import score_clip
from hyperframes_jax.experiments.closed_loop.episode import POLICIES, ClosedLoopConfig
from hyperframes_jax.experiments.closed_loop.runs import Episode, drive_episode
from hyperframes_jax.finetuning.fitting import finetune
from hyperframes_jax.finetuning.objects import find_objects
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.runtime.forecaster import Forecaster
from hyperframes_jax.runtime.prediction import predict
from hyperframes_jax.sim.scenarios import make_scenario
from hyperframes_jax.sim.simulate import simulate
from hyperframes_jax.training.config import ADAPTATION_LEARNING_RATE, TrainConfig
from hyperframes_jax.training.preparation import prepare
from hyperframes_jax.training.pretraining import pretrain
from hyperframes_jax.viz.recording import VIDEO_NAME
from hyperframes_jax.viz.report import write_report

PREVIEW_FRAMES = 12
FINETUNING_FRAMES = 60
FINETUNING_STEPS = 150


def run_demo(
    out: str | Path,
    platform: str = "car",
    seed: int = 2000,
    seconds: float = 8.0,
    steps: int = 60,
    drive_seconds: float = 7.0,
    objects: int = 10,
) -> Path:
    """Write the clips, dataset, model, forecasts and report into the new directory `out`, and return the report.

    `seed` selects the training drive, and `seed + 1` the unseen drive. The packaged weights were trained on seeds below
    1000. If `objects` is 0, fine-tuning is skipped.
    """
    loop = ClosedLoopConfig(seconds=drive_seconds)
    with stage_new_directory(out) as staging:
        packaged_model = SavedModel.load("sim")
        encoder = packaged_model.load_encoder()
        model_config = packaged_model.settings.model

        log_info("1/6 Simulating two drives")
        training_clip = simulate(staging / "clips" / "drive", platform, seed, seconds, lidar=False)
        unseen_clip = simulate(staging / "clips" / "unseen", platform, seed + 1, seconds)

        log_info("2/6 Computing targets from the first drive's video and odometry")
        prepare([training_clip], staging / "dataset", encoder)

        log_info("3/6 Training on them (compiling comes first, and takes a minute the first time)")
        config = TrainConfig(
            model_config, steps=steps, learning_rate=ADAPTATION_LEARNING_RATE, preview_frames=PREVIEW_FRAMES
        )
        pretrained = staging / "run"
        pretrain(staging / "dataset", pretrained, config, init="sim")

        object_count = min(objects, len(find_objects([training_clip], model_config.grid)))
        log_info(f"4/6 Learning class names from {object_count} labelled objects")
        model = pretrained
        if object_count:
            model = staging / "finetuned"
            finetune(pretrained, training_clip, model, object_count, frames=FINETUNING_FRAMES, steps=FINETUNING_STEPS)

        log_info("5/6 Forecasting and scoring the unseen drive")
        predict(unseen_clip, model, staging / "forecast")
        scores = evaluate_predictions([unseen_clip], staging / "forecast")
        forecaster = Forecaster.load(model, unseen_clip.cameras, encoder=encoder)
        scores["blank_images"] = score_clip(unseen_clip, forecast_blank_images(forecaster, unseen_clip)).metrics()

        log_info("6/6 Driving a car by the forecast, by the frozen present and by the true future")
        scenario = make_scenario(seed + 2, "oncoming")
        episode = drive_episode(scenario, SavedModel.load(pretrained), encoder, loop, staging / "episode.mp4")

        videos = {
            "The camera, the map with its forecasts, and the planner's costs.": staging / "forecast" / VIDEO_NAME,
            _describe_episode(episode): staging / "episode.mp4",
        }
        paragraphs = _describe_training(platform, seconds, steps, object_count)
        write_report(staging / "report.html", "A forecast learned without labels", paragraphs, videos, scores)
    return Path(out) / "report.html"


def _describe_training(platform: str, seconds: float, steps: int, object_count: int) -> list[str]:
    training = (
        f"A simulated {platform} drove for {seconds:g} seconds. Starting from the packaged weights, the "
        f"model took {steps} training steps on that drive's video and odometry, with no labels."
    )
    if object_count:
        training += f" It then learned class names from the boxes of {object_count} objects."
    evaluation = (
        "Here it forecasts a world that it has never seen, through another lens on another mounting, from one "
        "camera and drifting odometry. That world's boxes and LiDAR serve only to score it."
    )
    return [training, evaluation]


def _describe_episode(episode: Episode) -> str:
    scene = "One planner drives a car three times, while an oncoming one (outlined in white) turns across it."
    outcomes = [
        f"{POLICIES[outcome.policy]}: {outcome.end} after {outcome.seconds:.1f} s." for outcome in episode.outcomes
    ]
    return " ".join([scene, *outcomes])
