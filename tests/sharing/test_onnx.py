import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cm
from cm.diffusion import vae
from tests import support
from tests.sharing import test_pipelines
from tests.support import cli, random_model

pytest.importorskip("diffusers")
onnxruntime = pytest.importorskip("onnxruntime")
CLASSES, DIT, saved = test_pipelines.CLASSES, test_pipelines.DIT, test_pipelines.saved

MODELS = {
    "dit": DIT | CLASSES | {"depth": 1, "discrete": True},
    "unet": CLASSES | {"boundary": True, "resblock_updown": True},
    "vector": {"vector_size": 2, "patch_size": 2, "flow": True, "prediction": "v"},
    "condition": DIT | {"cond_channels": 1},
    "latents": DIT,
}


@pytest.mark.parametrize("name", support.slow_except(MODELS, "dit"))
def test_onnxruntime_makes_the_same_pictures_at_any_batch_size(name):
    if name == "latents":
        support.tiny_vae("vae")
    latent = vae.traits("vae") if name == "latents" else {}
    model = random_model(kind="consistency", **MODELS[name], **latent)
    cli("convert", model_path=saved(model), to="onnx", out="g.onnx").ok()
    assert str(support.ROOT).encode() not in Path("g.onnx").read_bytes()
    session = onnxruntime.InferenceSession("g.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    assert tuple(names) == model.spec.labels
    for count in (1, 5):
        possible = {
            "noise": torch.randn(count, *model.spec.shape),
            "label": torch.arange(count) % 3,
            "vector": torch.rand(count, 2),
            "condition": torch.rand(count, 1, 8, 8),
        }
        inputs = {item.name: possible[item.name] for item in session.get_inputs()}
        (theirs,) = session.run(["picture"], {key: x.numpy() for key, x in inputs.items()})
        ours = cm.sample(cm.load("ours.pt", precision="fp32"), **inputs)
        assert ours.abs().lt(0.99).any()
        np.testing.assert_allclose(theirs, ours, atol=2e-3)


def test_a_model_of_many_steps_is_refused():
    cli("convert", model_path=saved(random_model()), to="onnx", out="g.onnx").refused("18 steps")
    assert not Path("g.onnx").exists()
