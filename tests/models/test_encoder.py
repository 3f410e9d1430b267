import json
import shutil

import numpy as np
import pytest

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.encoder import DEFAULT_ENCODER, Encoder


def compute_reference_features(model, images, mean, std):
    """Compute the same features with the PyTorch model of transformers."""
    import torch

    pixels = torch.tensor((images / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    options = {} if model.config.model_type == "dinov2" else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        layers = model.eval()(pixels, output_hidden_states=True, **options).hidden_states
    rows, columns = (side // model.config.patch_size for side in images.shape[1:3])
    patch_tokens = [layers[index][:, -rows * columns :] for index in (len(layers[1:]) // 2, -1)]
    normalised = [torch.nn.functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) for tokens in patch_tokens]
    return torch.cat(normalised, -1).reshape(len(images), rows, columns, -1).numpy()


def make_random_images(patch, rows=3, columns=7):
    return np.random.default_rng(0).integers(0, 256, (2, rows * patch, columns * patch, 3), np.uint8)


@pytest.mark.slow
def test_dinov2_small_matches_transformers():
    pytest.importorskip("torch")
    from transformers import Dinov2Model

    try:
        encoder = Encoder.load(dtype=np.float32)
    except InputError as error:
        pytest.skip(str(error))
    images = make_random_images(14)
    model = Dinov2Model.from_pretrained(DEFAULT_ENCODER, local_files_only=True)
    expected = compute_reference_features(model, images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    np.testing.assert_allclose(encoder(images), expected, atol=2e-3)
    assert np.sqrt(np.mean((Encoder.load(dtype="bfloat16")(images) - expected) ** 2)) < 0.05
    assert np.sqrt(np.mean((Encoder.load()(images) - expected) ** 2)) < 0.1
    assert (encoder.feature_dim, encoder.input_size(1242, 375)) == (768, (588, 168))


@pytest.mark.parametrize("vocabulary_size", [pytest.param(32, id="siglip"), pytest.param(256, id="siglip2")])
def test_siglip_matches_transformers(tmp_path, vocabulary_size):
    """Fixed-resolution SigLIP 2 differs from SigLIP in its weights and text tower only."""
    torch = pytest.importorskip("torch")
    from transformers import SiglipConfig, SiglipModel

    torch.manual_seed(vocabulary_size)
    tower_config = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 4, "num_attention_heads": 3}
    text_config = tower_config | {"vocab_size": vocabulary_size, "bos_token_id": 0, "eos_token_id": 2}
    model = SiglipModel(SiglipConfig(text_config=text_config, vision_config=tower_config | {"image_size": 80}))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    images = make_random_images(16)
    expected = compute_reference_features(model.vision_model, images, 0.5, 0.5)
    np.testing.assert_allclose(Encoder.load(tmp_path, dtype=np.float32)(images), expected, atol=2e-4)
    assert np.sqrt(np.mean((Encoder.load(tmp_path)(images) - expected) ** 2)) < 0.05


@pytest.mark.parametrize("size", [(640, 480), (1242, 375), (480, 640), (3840, 2160), (64, 64)])
def test_input_size_keeps_shape_and_budget(tiny_dinov2, size):
    width, height = Encoder.load(tiny_dinov2).input_size(*size)
    assert width % 14 == height % 14 == 0
    assert width / height == pytest.approx(size[0] / size[1], rel=0.08)
    assert 490 <= width * height / 14**2 <= 512


def test_encoder_rejects_invalid_checkpoints_and_images(tiny_dinov2, tmp_path):
    with pytest.raises(InputError, match="absent: no such directory"):
        Encoder.load(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="multiples of 14"):
        Encoder.load(tiny_dinov2)(np.zeros((1, 15, 28, 3), np.uint8))
    corrupt_directory = shutil.copytree(tiny_dinov2, tmp_path / "corrupt")
    (corrupt_directory / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="bert"):
        Encoder.load(corrupt_directory)
    (corrupt_directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="corrupt: not a DINOv2"):
        Encoder.load(corrupt_directory)
