import copy
import json
import re
import shutil

import pytest
import torch
from model_kinds import CLASSIFIERS, DENOISERS, own_classifier
from safetensors.torch import load_file, save_file
from torch import nn

from unperturb import load_classifier, load_denoiser, load_purifier
from unperturb.identity import fingerprint
from unperturb.models.trained import DenoiserConfig
from unperturb.purify.denoisers import EDMDenoiser, ScoreDenoiser, VEDenoiser, VPDenoiser
from unperturb.purify.tiling import Tiled, Windowed

KINDS = CLASSIFIERS | DENOISERS


def load(kind, spec, precision="float32"):
    return (load_classifier if kind in CLASSIFIERS else load_denoiser)(spec, precision=precision)


@pytest.mark.parametrize(
    "kind", ["mnist-vp", "diffusers-ncsn", "edm", "mnist-lenet", "timm-resnet", "transformers", "clip-vit"]
)
def test_precision_and_place_do_not_count(tmp_path, kind):
    (first := tmp_path / "first").mkdir()
    spec = str(KINDS[kind](first))
    moved = spec.replace(str(first), str(shutil.copytree(first, tmp_path / "second")))
    found = {fingerprint(load(kind, moved, precision)) for precision in ("bfloat16", "float16", "float64")}
    assert found == {fingerprint(load(kind, spec))}
    assert re.fullmatch("[0-9a-f]{16}", found.pop())


@pytest.mark.parametrize(
    ("kind", "file", "changes"),
    [
        ("diffusers-ddpm", "scheduler_config.json", {"beta_end": 0.021}),
        ("diffusers-ddpm", "scheduler_config.json", {"prediction_type": "sample"}),
        ("diffusers-ddpm", "config.json", {"norm_eps": 0.01}),
        ("diffusers-edm", "scheduler_config.json", {"sigma_data": 0.4}),
        ("timm-resnet", "config.json", {"model_args": {"act_layer": "gelu"}}),
        ("transformers", "config.json", {"hidden_act": "relu"}),
        ("transformers", "preprocessor_config.json", {"image_mean": [0.4, 0.5, 0.5]}),
        ("clip-vit", "open_clip_config.json", {"preprocess_cfg": {"interpolation": "bilinear"}}),
    ],
    ids=str,
)
def test_settings_count(tmp_path, kind, file, changes):
    spec, path = KINDS[kind](tmp_path), tmp_path / file
    before = fingerprint(load(kind, spec))
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert fingerprint(load(kind, spec)) != before


def test_clip_counts_its_prompts_and_text_weights_and_not_their_embeddings(tmp_path):
    model = load_classifier(spec := CLASSIFIERS["clip-vit"](tmp_path))
    before = fingerprint(model)
    model.classes.add_(1e-6)
    model.blank.add_(1e-6)
    assert fingerprint(model) == before
    assert fingerprint(load_classifier(spec, templates=["a {}"])) != before
    weights = load_file(path := tmp_path / "open_clip_model.safetensors")
    save_file({name: value.clone() for name, value in weights.items()} | {"ln_final.bias": torch.ones(8)}, path)
    assert fingerprint(load_classifier(spec)) != before


def test_a_change_too_small_for_bfloat16_counts(tmp_path):
    path = CLASSIFIERS["cifar-resnet"](tmp_path)
    before, weights = fingerprint(load_classifier(path, precision="bfloat16")), torch.load(path)
    weights["linear.bias"][0] += 1e-7
    torch.save(weights, path)
    assert fingerprint(load_classifier(path, precision="bfloat16")) != before


def test_a_cifar_resnets_count_of_batches_counts_as_it_did_in_stored_runs(tmp_path):
    path = CLASSIFIERS["cifar-resnet"](tmp_path)
    before = fingerprint(load_classifier(path))
    torch.save(torch.load(path) | {"bn1.num_batches_tracked": torch.tensor(7)}, path)
    assert fingerprint(load_classifier(path)) != before


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_edit_after_loading_counts(precision):
    purifier = load_purifier("one-shot", "mnist-vp", precision=precision)
    edited = copy.deepcopy(purifier)
    assert fingerprint(edited) == fingerprint(purifier)
    next(edited.parameters()).add_(1)
    assert fingerprint(edited) != fingerprint(purifier)


def test_preconditioning_and_tiles_count_on_an_unloaded_network():
    network = DenoiserConfig(channels=1, widths=[8], blocks=[1], preconditioning="edm").network()
    vp = VPDenoiser(network)
    models = [network, vp, VEDenoiser(network), ScoreDenoiser(network), EDMDenoiser(network, 0.5, "epsilon")]
    models += [Tiled(vp, 8), Tiled(vp, 16), Tiled(vp, 8, channels=1), Windowed(vp, 8)]
    assert len(set(map(fingerprint, models))) == len(models)


def test_a_users_weights_count_exactly_and_its_class_does_not():
    class Renamed(nn.Sequential):
        pass

    model = own_classifier()
    model.register_buffer("mean", torch.zeros(3), persistent=False)
    renamed = Renamed(*copy.deepcopy(model)).to(memory_format=torch.channels_last)
    renamed.register_buffer("mean", torch.zeros(3), persistent=False)
    seen = [fingerprint(model)]
    assert fingerprint(renamed) == seen[0]
    for tensor in (model[0].bias.data, model.mean):
        tensor[0] = tensor[0].nextafter(torch.tensor(9.0))
        seen.append(fingerprint(model))
    assert len(set(seen)) == 3
