"""Run an exported step with NumPy and its runtime alone. Nothing here imports hyperframes_jax.

usage: python standalone.py STEP FRAMES.npz OUT.npz

FRAMES.npz holds each input of the step but its state, stacked over frames; OUT.npz gets each such output.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]


def load_step(path: Path) -> Callable[[Arrays], Arrays]:
    """A function from one frame's inputs to its outputs, which keeps the state."""
    run_model, state = (_load_onnx if path.suffix == ".onnx" else _load_stablehlo)(path)

    def run_step(frame: Arrays) -> Arrays:
        outputs = run_model(frame | state)
        state.update({name: outputs.pop(f"next_{name}") for name in state})
        return {name: np.asarray(array) for name, array in outputs.items()}

    return run_step


def _load_onnx(path: Path) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names, state = [output.name for output in session.get_outputs()], {}
    for spec in session.get_inputs():
        if spec.name.startswith("state_"):
            dtype_name = spec.type.removeprefix("tensor(").removesuffix(")")
            state[spec.name] = np.zeros(spec.shape, {"float": "float32"}.get(dtype_name, dtype_name))
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), state


def _load_stablehlo(path: Path) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    import jax

    jax.config.update("jax_enable_x64", True)
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    (inputs,), _ = exported.in_tree.unflatten(exported.in_avals)
    state = {name: np.zeros(spec.shape, spec.dtype) for name, spec in inputs.items() if name.startswith("state_")}
    return jax.jit(exported.call), state


def main(step_path: str, frames_path: str, out_path: str) -> None:
    run_step, frames = load_step(Path(step_path)), dict(np.load(frames_path))
    results = [run_step({name: frames[name][index, ...] for name in frames}) for index in range(len(frames["time_ns"]))]
    np.savez(out_path, **{name: np.stack([result[name] for result in results]) for name in results[0]})
    assert "hyperframes_jax" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
