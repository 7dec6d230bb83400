import copy
import pickle

import pytest
import torch
from small_models import RECIPES, Brightness, Nonlinear, smooth_images, two_rounds

from unperturb import Defended, Key, Purifier, UnperturbError, load_denoiser, load_purifier, parts
from unperturb.parts import EDM, EulerMaruyama, GaussianDenoiser, ManiNoise, Recombination, Round

STEPPED = [method for method in RECIPES if method not in ("one-shot", "adp")]


def test_one_shot_is_one_estimate_of_the_noised_image():
    images = smooth_images(2, 3, 8, 8)
    noisy = 2 * images - 1 + 0.5 * Key(0, path=[0, "noise"]).normal(images)
    found = load_purifier("one-shot", GaussianDenoiser(), sigma=0.5)(images, key=Key(0))
    torch.testing.assert_close(found, ((noisy / 2 + 1) / 2).clamp(0, 1))


@pytest.mark.parametrize(
    ("method", "sigma", "calls"),
    [
        ("one-shot", 0.25, 1),
        ("diffpure", 0.3388, 100),
        ("ddpm", 0.3388, 5),
        ("purify++", 0.23, 5),
        ("freqpure", 0.3388, 50),
        ("mani-pure", 0.21, 5),
        ("reap", 0.4264, 470),
        ("gdmp", 0.1276, 144),
        ("cgdm", 0.3388, 100),
        ("adp", 0.5, 19),
    ],
)
def test_defaults(method, sigma, calls):
    purifier = load_purifier(method, Nonlinear())
    purifier(smooth_images(1, 3, 8, 8))
    assert purifier.sigma == max(purifier.denoiser.sigmas) == pytest.approx(sigma, abs=5e-5)
    assert purifier.calls == len(purifier.denoiser.sigmas) == calls


@pytest.mark.parametrize("steps", [1, 7, 53, 100, 101])
@pytest.mark.parametrize("method", STEPPED)
def test_any_number_of_steps_from_t_100(method, steps):
    round_ = load_purifier(method, Nonlinear(), t=100, steps=steps).rounds[-1]
    assert (len(round_.sigmas) - 1, round(round_.sigmas[0], 4), round_.sigmas[-1]) == (steps, 0.3388, 0)


def levels_told(purifier, *size):
    purifier.denoiser.sigmas.clear()
    purifier(smooth_images(1, 3, *size))
    return purifier.denoiser.sigmas


@pytest.mark.parametrize(("method", "small", "large"), [("purify++", 0.23, 0.28), ("mani-pure", 0.21, 0.28)])
def test_the_default_noise_follows_the_size_and_a_given_one_does_not(method, small, large):
    usual, given = load_purifier(method, Nonlinear()), load_purifier(method, Nonlinear(), sigma=0.22)
    sizes = [(64, 64), (65, 8), (8, 224)]
    assert [levels_told(usual, *size)[0] for size in sizes] == pytest.approx([small, large, large])
    assert [levels_told(given, *size)[0] for size in sizes] == [0.22] * 3
    assert levels_told(load_purifier(method, Nonlinear(), resize=32), 99, 99)[0] == small


@pytest.mark.parametrize("method", ["purify++", "mani-pure"])
def test_the_last_step_leaves_from_last_sigma(method):
    purifier = load_purifier(method, Nonlinear(), sigma=0.3, steps=4, last_sigma=0.05)
    assert len(purifier.rounds[0].sigmas) == 5
    assert levels_told(purifier, 99, 8)[-1] == pytest.approx(0.05)


def test_heun_keeps_the_schedules_short_steps():
    (round_,) = load_purifier("purify++", Nonlinear(), solver="heun", steps=8, sigma=0.2877).rounds
    assert round_.solver == parts.Heun(0.75)
    assert round_.sigmas == pytest.approx(EDM().sigmas(25, 8), abs=1e-4)
    (round_,) = load_purifier("mani-pure", Nonlinear(), solver="heun", t=100).rounds
    assert (round_.solver, list(round_.sigmas)) == (parts.Heun(1), parts.ddpm_sigmas(parts.ddpm_sigma(100), 5))


def test_table_8_settings():
    purifier = load_purifier("purify++", Nonlinear(), total_steps=100, steps=30)
    assert (purifier.rounds[0].sigmas, purifier.calls) == (tuple(EDM().sigmas(100, 30)), 59)


def test_settings_reach_the_parts():
    (round_,) = load_purifier("purify++", Nonlinear(), solver="euler", noise="mani", reading="A′").rounds
    assert (round_.solver, round_.noise) == (EulerMaruyama(0.75), ManiNoise("A'"))
    (round_,) = load_purifier("mani-pure", Nonlinear(), lam=0, gamma=1.6, delta=0).rounds
    assert (round_.solver.lam, round_.noise.gamma, round_.guides) == (0, 1.6, (Recombination(None, None, 0),))


def test_mani_pure_without_its_two_parts_is_ddpm():
    images = smooth_images(1, 3, 32, 32)
    ablated = load_purifier("mani-pure", Nonlinear(), t=100, process="ddpm", noise="white", guides=[])
    assert torch.equal(ablated(images, key=Key(0)), load_purifier("ddpm", Nonlinear())(images, key=Key(0)))


@pytest.mark.parametrize("method", [*RECIPES, two_rounds, "small_models:two_rounds"])
def test_mani_noise_is_an_option_of_every_method(method):
    images = smooth_images(1, 3, 16, 16)
    white, mani = (load_purifier(method, Nonlinear(), noise=noise) for noise in ("white", "mani"))
    assert all(round_.noise == ManiNoise() for round_ in mani.rounds)
    assert not torch.allclose(white(images, key=Key(0)), mani(images, key=Key(0)), atol=1e-3)


def test_a_users_noise_solver_and_guide():
    purifier = load_purifier(
        lambda: [Round([0.4, 0.1, 0])],
        lambda x, sigma: x - sigma,
        noise=lambda image, key: torch.ones_like(image),
        solver=lambda step: step.estimate + step.sigma_next,
        guides=[lambda step: step.reference / 4],
    )
    images = torch.full((1, 3, 4, 4), 0.7)
    torch.testing.assert_close(purifier(images), torch.full_like(images, 0.8))


def test_every_draw_has_its_own_stream():
    keys = []

    def record(step):
        keys.append(step.key)
        return step.estimate

    def noise(image, key):
        keys.append(key)
        return image

    load_purifier(two_rounds, Nonlinear(), noise=noise, solver=record, guides=[record, record])(
        torch.rand(1, 1, 2, 2)
    )
    assert len(set(keys)) == len(keys) == 2 + 3 * 3


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("purify", {}, "use one-shot, .* jpeg, .* auto"),
        ("ddpm", {"steps": 0}, "steps = 0"),
        ("ddpm", {"steps": 2.5}, "steps = 2.5"),
        ("ddpm", {"sigma": -1}, "sigma = -1"),
        ("ddpm", {"sigma": float("nan")}, "sigma = nan"),
        ("ddpm", {"t": 0.1}, "t = 0.1"),
        ("ddpm", {"t": 100, "sigma": 0.3}, "not both"),
        ("ddpm", {"lam": -1}, "lam = -1"),
        ("ddpm", {"sigmas": 3}, "no setting 'sigmas'; it has .*sigma"),
        ("ddpm", {"reading": "B"}, "need noise='mani'"),
        ("ddpm", {"noise": "pink"}, "white, mani"),
        ("ddpm", {"guides": "low"}, "list of functions"),
        ("mani-pure", {"reading": "D"}, "reading = 'D'"),
        ("one-shot", {"steps": 3}, "no setting 'steps'"),
        ("purify++", {"total_steps": 25}, "goes with steps"),
        ("purify++", {"total_steps": 25, "steps": 26}, "from 1 to total_steps"),
        ("purify++", {"sigma": 0.001, "solver": "heun"}, "lowest level"),
        ("purify++", {"solver": "runge"}, "solver must be one of .*exponential-heun"),
        ("purify++", {"last_sigma": 0.3}, "last_sigma must be below sigma"),
        ("mani-pure", {"sigma": 0.1, "last_sigma": 0.1}, "last_sigma must be below sigma"),
        ("mani-pure", {"process": "ddpm", "last_sigma": 0.1}, "omit last_sigma"),
        ("purify++", {"lam": 1e200}, "lam = 1e"),
        ("purify++", {"process": "ou"}, "process = 'ou'"),
        ("os:getcwd", {}, "list of one or more Rounds"),
        ("small_models:absent", {}, "cannot build small_models:absent"),
    ],
)
def test_bad_settings(method, settings, message):
    with pytest.raises(UnperturbError, match=message):
        load_purifier(method, Nonlinear(), **settings)


def test_a_ddpm_step_given_as_sigma_is_pointed_out():
    with pytest.warns(UserWarning, match="give t instead"):
        load_purifier("ddpm", Nonlinear(), sigma=100)


@pytest.mark.parametrize("sigmas", [[], [0], [0.3], [0.1, 0.3, 0], [0.3, 0.3, 0], [float("nan"), 0]])
def test_bad_sigma_lists(sigmas):
    with pytest.raises(UnperturbError, match="fall strictly"):
        Round(sigmas)


@pytest.mark.parametrize("method", RECIPES)
def test_results_do_not_depend_on_the_batch(unet_folder, method):
    settings = {} if method == "one-shot" else {"steps": 3}
    purifier, images = (
        load_purifier(method, unet_folder, precision="float32", **settings),
        smooth_images(3, 3, 9, 14),
    )
    alone = [purifier(images[index : index + 1], key=Key(7, [index])) for index in range(3)]
    torch.testing.assert_close(purifier(images, key=Key(7)), torch.cat(alone), atol=1e-5, rtol=0)


def test_without_a_key_reseeding_torch_does_not_repeat_the_noise():
    purifier, images = load_purifier("ddpm", Nonlinear()), smooth_images(1, 3, 8, 8)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(purifier(images))
    assert not torch.equal(*draws)


def test_a_grey_image_is_purified_as_its_colour_copy(unet_folder):
    purifier, grey = load_purifier("one-shot", unet_folder, sigma=0.05), smooth_images(2, 1, 11, 8)
    colour = purifier(grey.repeat(1, 3, 1, 1), key=Key(0))
    torch.testing.assert_close(purifier(grey, key=Key(0)), colour.mean(1, keepdim=True))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (1, 3, 1, 1), (2, 1, 1, 50), (1, 3, 33, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_shape_dtype_and_range_are_kept_and_the_input_is_untouched(unet_folder, shape, dtype):
    images = (1.06 * torch.rand(shape) - 0.03).to(dtype)
    original = images.clone()
    purified = load_purifier("mani-pure", unet_folder, steps=2)(images)
    assert (purified.shape, purified.dtype) == (shape, dtype)
    assert ((purified >= 0) & (purified <= 1)).all()
    assert torch.equal(images, original)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * 255, "pass images / 255"),
        (lambda x: (x * 255).byte(), "pass images / 255"),
        (lambda x: 2 * x - 1, r"pass \(images \+ 1\) / 2"),
        (lambda x: (x - 0.45) / 0.22, "before normalisation"),
        (lambda x: x[0], r"image\[None\]"),
        (lambda x: x.permute(0, 2, 3, 1), "NHWC"),
        (lambda x: x.numpy(), "not ndarray"),
        (lambda x: x.where(x > 0.1, torch.nan), "NaN"),
    ],
)
def test_images_in_another_convention_are_refused(spoil, message):
    with pytest.raises(UnperturbError, match=message):
        load_purifier("ddpm", Nonlinear())(spoil(torch.rand(1, 3, 8, 8)))


@pytest.mark.parametrize(
    ("denoiser", "message"), [(lambda x, sigma: x / 0, "NaN or infinity"), (lambda x, sigma: x[:, :1], "shape")]
)
def test_a_broken_denoiser_is_an_error(denoiser, message):
    with pytest.raises(UnperturbError, match=message):
        Purifier(denoiser, [Round([0.2, 0])])(torch.rand(1, 3, 4, 4))


def test_defended_classifies_the_purified_image_and_can_be_copied(unet_folder):
    purifier = load_purifier("mani-pure", load_denoiser(unet_folder), steps=2)
    model, images = Defended(purifier, Brightness()), smooth_images(2, 3, 8, 8)
    expected = Brightness()(purifier(images, key=Key(0)))
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with torch.inference_mode():
            assert torch.equal(twin(images, key=Key(0)), expected)


@pytest.mark.parametrize("part", [parts.Heun, parts.ManiNoise, parts.WhiteNoise, parts.Recombination])
def test_a_part_refuses_a_misspelt_setting(part):
    with pytest.raises(UnperturbError, match="no setting 'lamda'"):
        part(lamda=0)
    with pytest.raises(UnperturbError, match="not the class"):
        parts.Round([1, 0], solver=part)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lam": 2, "solver": "heun"}, "unstable"), ({"total_steps": 25, "steps": 20}, "erases")],
)
def test_destructive_settings_warn(settings, message):
    with pytest.warns(UserWarning, match=message):
        load_purifier("purify++", parts.GaussianDenoiser(), **settings)


def test_a_recipe_that_takes_any_keyword_still_gets_its_parts_set():
    purifier = load_purifier(
        lambda **_: [parts.Round([1, 0])], parts.GaussianDenoiser(), noise="mani", lam=0.5, x=1
    )
    assert purifier.rounds == (parts.Round([1, 0], parts.ManiNoise(), parts.Exponential(0.5)),)


@pytest.mark.parametrize("precision", ["float64", "float32", "bfloat16"])
def test_a_precision_leaves_the_callers_module_alone(precision):
    class Own(torch.nn.Conv2d):
        channels = 3

        def forward(self, x, sigma):
            return super().forward(x)

    own, grey = Own(3, 3, 1), torch.rand(1, 1, 4, 4)
    purified = load_purifier("one-shot", own, precision=precision)(grey, key=Key(0))
    assert (own.weight.dtype, own.weight.requires_grad) == (torch.float32, True)
    torch.testing.assert_close(purified, load_purifier("one-shot", own)(grey, key=Key(0)), atol=0.01, rtol=0)


@pytest.mark.parametrize("method", ["purify++", "mani-pure", "adp", "one-shot,remover=1"])
@pytest.mark.parametrize("habit", ["in place", "one buffer"])
def test_a_denoiser_that_reuses_memory_purifies_as_one_that_does_not(method, habit):
    images, buffer = smooth_images(2, 3, 8, 8), torch.empty(2, 3, 8, 8)

    def purified(out):
        def denoiser(x, sigma):
            return torch.div(x, 1 + 4 * sigma**2, out=out(x))

        denoiser.remover = lambda x: torch.div(x, 9, out=out(x))
        return load_purifier(method, denoiser)(images, Key(0))

    assert torch.equal(purified(lambda x: x if habit == "in place" else buffer), purified(lambda x: None))
