"""Score a frustum model on the outlines of true 3D boxes: python recipes/score_frustums.py MODEL CLIP...

A clip with 2D boxes of its own is scored on those outlines all the same.
"""

from pathlib import Path

import tyro

from hyperframes_jax.cli.process import tune_process

RANGES_M = ((0, 20), (20, 40), (40, 120))


def main(model: str, clips: list[Path], /, jitter: float = 0.0) -> None:
    """Print the mean scores of each class, pooled over the clips.

    Args:
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        clips: Clips with a camera, scans and 3D labels.
        jitter: The deviation of noise on the 2D boxes' edges, as a fraction of their size.
    """
    tune_process()
    import numpy as np

    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.evaluation.lifting import score_lifting
    from hyperframes_jax.runtime.lifter import Lifter, read_frustum_samples

    samples = (sample for path in clips for sample in read_frustum_samples(Clip.open(path), images=False))
    scores = score_lifting(Lifter.load(model), samples, jitter)
    names, hidden, range_m = scores["name"], scores["occlusion"] == 2, scores["range_m"]
    groups = {name: names == name for name in np.unique(names)}
    groups |= {f"{name}, at most half hidden": (names == name) & ~hidden for name in np.unique(names)}
    for low, high in RANGES_M:
        groups[f"car, at most half hidden, {low} to {high} m"] = (
            (names == "car") & ~hidden & (low <= range_m) & (range_m < high)
        )
    print("| | Boxes | BEV IoU | 3D IoU | Right class | Right way round |\n|---|---|---|---|---|---|")
    for name, selected in groups.items():
        if selected.any():
            means = (scores[column][selected].mean() for column in ("bev_iou", "iou_3d", "right_class", "right_way"))
            print(f"| {name} | {selected.sum()} | {' | '.join(f'{mean:.3f}' for mean in means)} |")


if __name__ == "__main__":
    tyro.cli(main)
