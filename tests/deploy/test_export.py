"""The graph against torch, under ONNX Runtime."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from small_models import Nonlinear, cheap_settings, smooth_images, tiny_unet
from torch import nn
from torchvision.transforms import Normalize

from unperturb import Defended, Key, load_defence, load_purifier
from unperturb.deploy.onnx.export import check, in_runtime, in_torch, open_session, session_with_draws
from unperturb.deploy.onnx.graph import build_graph
from unperturb.deploy.onnx.operators import RealArithmetic, resize
from unperturb.deploy.onnx.tracing import Applied, trace
from unperturb.errors import UnperturbError
from unperturb.models.classifier import Classifier, Preprocessing
from unperturb.purify.guides import Recombination
from unperturb.purify.noise import ManiNoise, Rings
from unperturb.purify.purifier import Purifier
from unperturb.purify.rounds import Round
from unperturb.runtime.precision import has_int8

pytestmark = pytest.mark.usefixtures("quick_tracing")


def assert_matches(graph, *shapes):
    session = session_with_draws(graph)
    for shape in shapes:
        found, drawn = in_runtime(graph, session, images := smooth_images(*shape), 0)
        torch.testing.assert_close(found, in_torch(graph, images, drawn), atol=2e-5, rtol=0)


class Shrink(nn.Module):
    """Few operations to trace, and not linear."""

    def forward(self, x, sigma):
        return x - sigma * x.tanh()


@pytest.mark.parametrize(
    "methods",
    [("reap,steps=1", "purify++,steps=2"), ("adp,steps=2", "gdmp,steps=2,rounds=2", "diffpure,steps=3")],
    ids=" then ".join,
)
def test_the_methods_match_torch_at_any_size(methods):
    """They share a graph. The later ones keep most of their input, so an error in any reaches the result."""
    purifier = Purifier(Shrink(), [each for method in methods for each in load_purifier(method, Shrink()).rounds])
    assert_matches(build_graph(purifier), (1, 3, 5, 8), (4, 3, 16, 11))


@pytest.mark.parametrize(("size", "sigma"), [((8, 8), 0.23), ((8, 80), 0.28), (None, 0.28)])
def test_a_graph_has_the_noise_of_its_size(size, sigma):
    graph = build_graph(load_purifier("purify++", Shrink(), steps=1), size=size)
    assert graph.preprocessor.sigma == pytest.approx(sigma)
    assert_matches(graph, (1, 3, *(size or (8, 8))))


@pytest.mark.parametrize("numbers", [tuple, torch.tensor])
def test_a_model_may_normalise_with_torchvision(numbers):
    normalise = Normalize(numbers([0.4, 0.5, 0.6]), numbers([0.2, 0.3, 0.25]))
    model = nn.Sequential(normalise, nn.Flatten(), nn.Linear(3 * 8 * 8, 4))
    assert_matches(build_graph(load_defence("one-shot", model, denoiser=Shrink()), size=(8, 8)), (2, 3, 8, 8))
    assert model[0] is normalise


@pytest.mark.skipif(not has_int8(), reason="int8 needs an x86 CPU")
def test_a_diffusers_unet_in_int8_matches_torch(unet_folder):
    graph = build_graph(load_purifier("ddpm,steps=1", unet_folder, precision="int8", device="cpu"))
    assert any(node.op_type == "QuantizeLinear" for node in graph.model.graph.node)
    assert check(graph) < 4 / 255


def test_the_noise_input_takes_a_real_keys_draws():
    """The oracle here is the purifier with a plain key, so it does not share the export's numbering."""
    purifier, images = load_purifier("one-shot", Nonlinear(), copies=3), smooth_images(2, 3, 6, 7)
    graph, key = build_graph(purifier, noise_input=True), Key(5)
    pairs = [key.fold(0), key.fold(0).fold("pair").fold(1)]
    noise = torch.stack([pair.fold("noise").normal(images) for pair in pairs], 1)
    session = open_session(graph.model.SerializeToString())
    (found,) = session.run(["purified"], {"images": images.numpy(), "noise": noise.numpy()})
    np.testing.assert_allclose(found, purifier(images, key=key), atol=1e-6)
    assert session.get_inputs()[1].shape == ["batch", 2, 3, "height", "width"]
    assert not any("Random" in node.op_type for node in graph.model.graph.node)


class WithRemover(Shrink):
    def remover(self, x):
        return (x + 1) / 100


class Corner(nn.Module):
    def forward(self, images):
        return 50 * images[:, :, 0, 0]


def test_a_gate_with_faint_noise_and_exposure_matches_torch_at_any_size():
    """The shortcut clears the darkest image, so torch purifies only the other rows."""
    purifier = load_purifier("one-shot", WithRemover(), by_exposure=True)
    gate = load_defence("gated", Corner(), purifier=purifier, max_collapse=0.01, clear_below=0.2)
    graph = build_graph(gate, noise_input=True)
    session, key, flags = open_session(graph.model.SerializeToString()), Key(5), []
    for size in ((5, 7), (30, 41), (3, 300)):
        images = smooth_images(8, 3, *size) * torch.linspace(0.05, 1, 8)[:, None, None, None]
        noise = torch.stack([each.normal(images) for each in (key.fold("faint"), key.fold(0).fold("noise"))], 1)
        logits, score, flagged = session.run(None, {"images": images.numpy(), "noise": noise.numpy()})
        expected = gate.decide(images, key)
        np.testing.assert_allclose(logits, expected.outputs, atol=1e-4)
        np.testing.assert_allclose(score, expected.score, rtol=1e-3, atol=1e-3)
        assert (flagged.tolist(), score[0]) == (expected.flagged.tolist(), 0)
        flags += flagged.tolist()
    assert any(flags)
    assert check(graph) < 1e-4


def test_mani_pure_matches_torch():
    purifier = load_purifier("mani-pure", Shrink(), steps=2)
    purifier.denoiser.channels = 1
    assert_matches(build_graph(purifier, size=(21, 32)), (1, 1, 21, 32), (4, 1, 21, 32))


@pytest.mark.parametrize("size", [(32, 32), (21, 35), (1, 6)])
def test_real_arithmetic_matches_torchs_complex(size):
    image, other, guide = smooth_images(2, 3, *size), smooth_images(2, 3, *size), Recombination()
    image[0, 0] = 0.5  # which has no phase
    rings, disc = Rings(*size, 8, image.device), guide.disc(*size, image.device)

    def results():
        noises = [ManiNoise(name).adapt(Key(0).normal(image), 2 * image - 1, rings) for name in ("A", "B", "C")]
        return [guide.displacement(2 * other - 1, image, disc), *noises]

    expected = results()
    with RealArithmetic():
        found = results()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_diffusers_unet_is_tiled_as_in_torch(tmp_path):
    """One level, with attention in its middle block: tracing takes time for each layer."""
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    tiny_unet(block_out_channels=(8,), **blocks).save_pretrained(tmp_path)
    DDPMScheduler().save_pretrained(tmp_path)
    purifier = load_purifier("ddpm", tmp_path, steps=2, precision="float32", device="cpu")
    assert_matches(build_graph(purifier, size=(19, 5)), (1, 3, 19, 5), (2, 3, 19, 5))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("target", [14, (16, 9)])
def test_resizing_matches_the_classifiers(interpolation, target):
    settings = Preprocessing(size=(12, 12), resize=target, interpolation=interpolation, mean=[0], std=[1])
    model = trace(Applied(partial(resize, settings)), {"images": ("batch", 3, "height", "width")}, "resized")
    session, classifier = open_session(model.SerializeToString()), Classifier(nn.Identity(), settings, None)
    for size in ((12, 12), (14, 14), (12, 13), (14, 17), (14, 19), (5, 7), (41, 30), (3, 50), (64, 15), (1, 1)):
        images = torch.rand(2, 3, *size)
        (found,) = session.run(None, {"images": images.numpy()})
        np.testing.assert_allclose(found, classifier.resize(images), atol=1e-5, err_msg=str(size))


def test_every_draw_is_standard_normal_and_unrelated_to_the_others():
    """Both rounds' guides draw like one tensor, so their nodes are alike and an optimiser might merge them."""

    def guide(step):
        return step.key.normal(step.image) / 100

    graph = build_graph(Purifier(Shrink(), [Round([0.2, 0], guides=[guide])] * 2))
    images = {"images": np.zeros((2, 3, 100, 100), np.float32)}
    sessions = [session_with_draws(graph) for _ in range(2)]
    rows = np.reshape([session.run(None, images)[1:] for session in sessions for _ in range(2)], (-1, 30_000))
    assert len(rows) == 2 * 2 * 4 * 2  # sessions, calls, draws, images
    # The bounds are over six standard errors, as ONNX Runtime seeds itself.
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.065
    assert np.abs(rows.mean(1)).max() < 0.04
    assert np.abs(rows.std(1) - 1).max() < 0.03


def test_the_check_refuses_noise_that_is_not_the_keys():
    def noise(image, key):
        return key.normal(image) + torch.randn_like(image)

    graph = build_graph(load_purifier("one-shot", Shrink(), noise=noise))
    for in_int8 in (False, True):
        with pytest.raises(UnperturbError, match="differs from torch"):
            check(replace(graph, rounds_activations=in_int8))


class Chaotic(nn.Module):
    def forward(self, images):
        return (1e9 * images.mean(3).flatten(1)[:, :50]).sin()


def test_the_check_allows_for_a_model_that_magnifies_int8s_rounding_but_not_for_another_model():
    graph = build_graph(Defended(load_purifier("one-shot", Shrink()), Chaotic()), size=(20, 9))
    with pytest.raises(UnperturbError, match="differs from torch"):
        check(graph)
    rounding = replace(graph, rounds_activations=True)
    assert check(rounding) > 0.1
    with pytest.raises(UnperturbError, match="differs from torch"):
        check(replace(rounding, reference=lambda *given: (graph.reference(*given)[0] + 10,)))


def test_the_check_passes_a_gate_whose_close_call_went_the_other_way_but_not_one_that_always_does():
    graph = build_graph(load_defence("gated,purifier=bit-depth", Corner(), max_collapse=1e6), noise_input=True)

    def overturned(times):
        jumps = [20] * times

        def reference(images, key):
            logits, score, _ = graph.reference(images, key)
            score = score + (jumps.pop() if jumps else 0)
            return logits, score, score > 1

        return replace(graph, reference=reference)

    assert check(overturned(1)) < 1e-4
    with pytest.raises(UnperturbError, match="differs from torch by 20"):
        check(overturned(100))


@pytest.mark.parametrize(
    ("method", "denoiser", "message"),
    [
        ("cgdm", Shrink(), "cgdm cannot be exported"),
        ("freqpure", Shrink(), "--size"),
        ("one-shot", lambda x, sigma: x if x.sum() > 0 else -x, "branches on the values"),
    ],
)
def test_what_cannot_be_exported_says_so(method, denoiser, message, capfd):
    with pytest.raises(UnperturbError, match=message):
        build_graph(load_purifier(method, denoiser, **cheap_settings(method)))
    assert capfd.readouterr() == ("", "")


def test_weights_beyond_one_file_are_refused():
    with pytest.raises(UnperturbError, match="at most 2 GB"):
        build_graph(Defended(load_purifier("one-shot", Shrink()), nn.Linear(30_000, 30_000, device="meta")))


def test_a_users_module_is_traced_as_it_is():
    purifier = load_purifier(nn.AvgPool2d(3, 1, 1))
    assert_matches(build_graph(purifier), (2, 3, 5, 8))


def test_a_bug_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("unperturb.deploy.onnx.graph.Rings", lambda *_: {}["bug"])
    with pytest.raises(KeyError):
        build_graph(load_purifier("mani-pure", Shrink()), size=(8, 8))
