"""A network as a config and plain arrays: conversion from and to NNX modules, safetensors files, and downloads."""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import write_dataclass
from hyperframes_jax.models.compilation import disable_x64

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
DEFAULT_OFFLINE_DIRECTORY = "~/.local/share/hyperframes-jax/models"
"""Where manually downloaded Hub repositories are looked up, unless `HYPERFRAMES_MODELS` is set."""

Weights = dict[str, Any]
"""Nested dictionaries of arrays: "params", which the optimiser trains, and "statistics", which it does not."""


class NetworkConfig[NetworkT: nnx.Module](Hashable, Protocol):
    """A frozen dataclass that determines a network, except for its weights. It is stored as `config.json`."""

    def build_network(self, rngs: nnx.Rngs) -> NetworkT:
        """Construct the network with random weights."""
        ...


def split_network(network: nnx.Module) -> tuple[nnx.GraphDef[Any], Weights]:
    """Separate a network's static structure from its arrays."""
    graph, params, statistics = nnx.split(network, nnx.Param, ...)
    return graph, {"params": nnx.to_pure_dict(params), "statistics": nnx.to_pure_dict(statistics)}


@cache
@disable_x64
def build_abstract_network(config: NetworkConfig) -> tuple[nnx.GraphDef[Any], Weights]:
    """Return a network's structure, and the shapes and types of its weights, without allocating them."""
    return split_network(nnx.eval_shape(lambda: config.build_network(nnx.Rngs(0))))


def merge_network[NetworkT: nnx.Module](config: NetworkConfig[NetworkT], weights: Weights) -> NetworkT:
    """Build the network that has `weights`. Call this inside `jax.jit`, so that it runs only during tracing."""
    graph, _ = build_abstract_network(config)
    return nnx.merge(graph, weights["params"], weights["statistics"])


def read_weights(model_directory: Path, config: NetworkConfig, optional_prefixes: tuple[str, ...] = ()) -> Weights:
    """Read weights that fit `config` exactly, ignoring other modules whose names start with `optional_prefixes`."""
    weights_path = model_directory / WEIGHTS_FILE
    try:
        tensors = load_file(weights_path)
    except SafetensorError as error:
        raise InputError(f"{weights_path}: damaged ({error})") from error
    _, abstract_weights = build_abstract_network(config)
    expected = _flatten_weights(abstract_weights)
    stored_keys = {key for key in tensors if not key.partition(".")[2].startswith(optional_prefixes)}
    for key in sorted(expected.keys() | stored_keys):
        actual_shape = tensors[key].shape if key in tensors else "absent"
        expected_shape = expected[key].shape if key in expected else "absent"
        if actual_shape != expected_shape:
            raise InputError(
                f"{model_directory}: does not fit the model's config: "
                f"{key} is {actual_shape}, and should be {expected_shape}"
            )
        if not np.isfinite(tensors[key]).all():
            raise InputError(f"{weights_path}: {key} is not finite")
    leaves = [tensors[key].astype(leaf.dtype) for key, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(abstract_weights), leaves)


def write_model(output_directory: Path, config: NetworkConfig, weights: Weights) -> None:
    """Write a new model directory. Parameters are stored as float16; statistics keep their precision."""
    half_params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float16), weights["params"])
    tensors = _flatten_weights(weights | {"params": half_params})
    output_directory.mkdir()
    (output_directory / WEIGHTS_FILE).write_bytes(
        save({key: np.array(leaf, order="C") for key, leaf in tensors.items()})
    )
    write_dataclass(output_directory / CONFIG_FILE, config, FORMAT_VERSION)


def _flatten_weights(weights: Weights) -> Mapping[str, Any]:
    """Return the arrays by their safetensors keys, which are their dotted paths."""
    leaves = jax.tree.leaves_with_path(weights)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def fetch_model_files(name: str | Path, file_names: Sequence[str]) -> Path:
    """Return a local directory that holds `file_names`: `name` itself, or a copy of the Hub repository `name`."""
    path = Path(name).expanduser()
    if path.is_dir():
        if missing_names := _find_missing_files(path, file_names):
            raise InputError(f"{name}: the directory has no {missing_names[0]}")
        return path
    if path.is_file():
        raise InputError(f"{name}: is a file; give the directory that holds {file_names[0]}")
    if isinstance(name, Path) or path.is_absolute() or name.count("/") != 1 or name.startswith("."):
        raise InputError(f"{name}: no such directory")
    offline_directory = Path(os.environ.get("HYPERFRAMES_MODELS") or DEFAULT_OFFLINE_DIRECTORY).expanduser() / name
    if not _find_missing_files(offline_directory, file_names):
        return offline_directory
    return _download_from_hub(name, file_names, offline_directory)


def _download_from_hub(repository_id: str, file_names: Sequence[str], offline_directory: Path) -> Path:
    """Return the Hub cache's directory of the files. If they cannot be downloaded, say how to do that manually."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    # An id such as runs/yrad is a mistyped path, which should fail without waiting for the network.
    local_parent = Path(repository_id).expanduser().parent
    try:
        cached_paths = [hub.try_to_load_from_cache(repository_id, file_name) for file_name in file_names]
        if all(isinstance(path, str) for path in cached_paths):
            return Path(str(cached_paths[0])).parent
        if local_parent.is_dir():
            raise FileNotFoundError(f"{local_parent} is a local directory, so the Hub was not asked")
        with suppress(errors.HfHubHTTPError):  # One request fails fast; a download would retry an unreachable Hub.
            hub.get_hf_file_metadata(hub.hf_hub_url(repository_id, file_names[0]))
        downloaded_paths = [hub.hf_hub_download(repository_id, file_name) for file_name in file_names]
        return Path(downloaded_paths[0]).parent
    except Exception as error:  # The errors of the Hub client and of its HTTP library share no other base class.
        cause = str(error).strip().partition("\n")[0]
        message = f"{repository_id}: no such directory, and not available from the Hugging Face Hub ({cause})"
        name_errors = errors.HFValidationError | errors.RemoteEntryNotFoundError | errors.RepositoryNotFoundError
        if local_parent.is_dir() or isinstance(error, name_errors):
            raise InputError(message) from error
        links = "".join(
            f"  https://huggingface.co/{repository_id}/resolve/main/{file_name}\n"
            for file_name in _find_missing_files(offline_directory, file_names)
        )
        raise InputError(
            f"{message}.\nTo work offline, download\n{links}into the directory\n  {offline_directory}"
        ) from error


def _find_missing_files(directory: Path, file_names: Sequence[str]) -> list[str]:
    return [file_name for file_name in file_names if not (directory / file_name).is_file()]
