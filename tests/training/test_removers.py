"""Training a denoiser with a remover, and the bank of attacks that it learns from."""

import numpy as np
import pytest
import torch
import toys
from small_runs import command, largest_difference, refusal, settings_for, stop_after, stored, train

import unperturb
from unperturb import Key
from unperturb.attacks.threat import Threat
from unperturb.data.in_python import InMemory
from unperturb.training import denoising
from unperturb.training.crops import CropSampler
from unperturb.training.removing import GRID, AttackBank, block_attack, delivered, mixed_attack, varied, zoomed

pytestmark = pytest.mark.usefixtures("few_images")
REMOVING = "--architecture light --sigma 0.2 --classifier toys:linear --attack transfer --remover 16"
EPS = 8 / 255


def test_a_remover_learns_the_attack_and_leaves_clean_images_alone():
    """Every attack on the linear model is along one direction, and the clean images are flat."""
    levels = np.random.default_rng(0).integers(96, 160, size=(200, 1, 1, 1), dtype=np.uint8)
    np.savez("data.npz", images=np.tile(levels, (1, 8, 8, 3)))
    train(f"{REMOVING} --images 1280 --attack-steps 3 --label-weight 0 --learning-rate 0.04")
    purifier, clean = unperturb.load_purifier(denoiser="model"), torch.full((1, 3, 8, 8), 0.5)
    attack = EPS * toys.DIRECTION.sign()
    assert (purifier.correction(clean + attack) - attack).norm() < 0.5 * attack.norm()
    assert purifier.correction(clean).norm() < 0.15 * attack.norm()
    assert stored("model")["scores"]["Attacks' energy removed, %"] > 60


@pytest.mark.usefixtures("bright_images")
def test_attacked_and_honest_images_train_at_their_own_sigma(monkeypatch):
    centres = []
    monkeypatch.setattr(denoising, "level_near", lambda sigma, _chance: centres.append(sigma) or sigma)
    train(f"{REMOVING} --sigma-factors 0.5,2 --remover-limit 9 --focus 1 --attacked 0.25 --images 8 --batch 8")
    assert centres == pytest.approx([0.4] * 2 + [0.1] * 6)
    purifier = unperturb.load_purifier(denoiser="model")
    assert purifier.rounds[0].adaptive
    assert purifier.denoiser.sigma_factors(torch.empty(0)) == (0.5, 2)
    assert purifier.denoiser.remover_limit(torch.empty(0)) == 9


def test_a_stopped_run_resumes_to_the_same_weights():
    options = f"{REMOVING} --images 96 --reuse 2 --remover-batches 2 --victim toys:swapped --flip"
    stop_after(3, command(options, "stopped"))
    assert largest_difference(train(options, "stopped"), train(options)) == 0


def test_it_starts_from_a_deeper_denoiser_that_has_no_remover(capsys):
    deep = train("--images 16 --blocks 2", "deep")
    options = "--init deep --sigma 0.2 --classifier toys:linear --attack transfer --remover 16 --images 16"
    shallow = train(f"{options} --learning-rate 1e-9")
    assert torch.allclose(shallow["denoising.stem.weight"], deep["stem.weight"], atol=1e-6)
    assert stored("model")["comparison"]["clean"].keys() == {"bare", "before", "after"}
    assert "fewer blocks" in refusal(command(f"{options} --blocks 3", "other"), capsys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--remover 16", "a remover learns from attacks"),
        ("--victim toys:linear", "with a --remover"),
        (f"{REMOVING} --remover-limit 0", "remover limit"),
        ("--sigma-factors 0.5,2", "give --remover too"),
        (f"{REMOVING} --sigma-factors 0.5", "--sigma-factors"),
        (f"{REMOVING} --teacher default@1", "--remover none"),
        (f"{REMOVING} --attack-size 4", "at least the side of a crop"),
    ],
)
def test_mistakes_are_named(options, message, capsys):
    assert message in refusal(command(options), capsys)


@pytest.mark.parametrize(
    ("side", "options", "limit"),
    [
        (32, {}, 16),
        (32, {"eps": "2/255"}, 16),
        (32, {"eps": "16/255"}, 32),
        (32, {"eps": "0.9"}, 255),
        (32, {"norm": "l2", "eps": "0.5"}, 16),
        (32, {"eps": "16/255", "remover_limit": 9}, 9),
        (224, {"eps": "4/255"}, 12),
        (224, {}, 16),
    ],
)
def test_an_inherited_limit_is_at_least_twice_the_budget(side, options, limit):
    assert settings_for((side, side), **options).remover_limit == limit


def test_fine_tuning_starts_from_the_bundled_model_that_fits():
    small, photo = settings_for((64, 48)), settings_for((300, 400))
    assert (small.init, small.architecture, small.size) == ("small@2", "unet", None)
    assert (photo.init, photo.architecture, photo.size) == ("photo@2", "light", 224)
    assert all(each.remover and not each.remover_gain and each.attack_steps > 1 for each in (small, photo))
    assert settings_for((50, 100)).size == 50
    for plain in ({"remover": "none"}, {"attack": "exact"}, {"attack": "none"}, {"teacher": "default@1"}):
        assert settings_for((32, 32), **plain).remover is None


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_every_kind_of_attack_keeps_its_budget_and_goes_the_right_way(norm):
    images, labels = toys.at_distances([0.1] * 6)
    threat = Threat(norm, EPS if norm == "linf" else 0.5)
    for seed in range(12):
        found = mixed_attack(lambda x, _: toys.Linear()(x), images, threat, 8, np.random.default_rng(seed), Key(0))
        assert threat.distance(found, images).max() <= threat.eps * 1.0001
        assert ((toys.score(found) - toys.score(images)) * (1 - 2 * labels)).mean() > 0.05
    assert not images.requires_grad


def test_a_photos_crops_keep_their_place_on_the_classifiers_grid():
    """This classifier looks only at the grid's corners, so its attack marks them."""

    def corners(images, _key):
        level = images[:, :, ::GRID, ::GRID].mean((1, 2, 3))
        return torch.stack([level, -level], 1)

    photos = InMemory(torch.full((4, 3, 96, 96), 0.5), None)
    sampler = CropSampler(photos, size=96, values=1, transform=lambda x: x, batch=4, seed=0, flip=False)
    sizes = {"size": 32, "batch": 4, "attacked": 4, "reuse": 1, "most_steps": 8}
    threat, cpu = Threat("linf", EPS), torch.device("cpu")
    bank = AttackBank(sampler, [corners], lambda images, _key: images, threat, **sizes, seed=(0,), device=cpu)
    pairs = [bank.draw(step, range(4), (3, 6)) for step in range(12)]
    mean = torch.cat([attacked - clean for _, clean, attacked in pairs]).mean((0, 1))
    folded = mean.reshape(4, GRID, 4, GRID).mean((0, 2))
    assert divmod(int(folded.argmin()), GRID) == (3, 6)


def test_honest_variations_are_slight_and_stay_pictures():
    image, random = torch.rand(3, 4, 4).repeat_interleave(8, 1).repeat_interleave(8, 2), np.random.default_rng(0)
    assert varied(image, 0, random) is image
    for _ in range(20):
        changed = varied(zoomed(image[None], 32, random)[0], 1, random)
        assert torch.allclose(255 * changed, (255 * changed).round().clamp(0, 255), atol=1e-4)
        assert 0 < (changed - image).abs().mean() < 0.12
        assert zoomed(image[None], 16, random).shape == (1, 3, 16, 16)


def test_an_image_and_its_attack_are_delivered_in_the_same_way():
    image, random = torch.rand(3, 16, 16), np.random.default_rng(0)
    sent = [delivered(torch.stack([image, image]), random) for _ in range(40)]
    assert all(torch.equal(*pair) for pair in sent)
    assert 12 <= sum(not torch.equal(pair[0], image) for pair in sent) <= 32


@pytest.mark.usefixtures("bright_images")
def test_a_new_remover_edits_no_pixel_unless_it_is_asked_to():
    train(f"{REMOVING} --images 8 --batch 8")
    (only,) = unperturb.load_purifier(denoiser="model").rounds
    assert (only.remover, only.by_exposure) == (0, True)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_blocks_use_the_whole_budget_and_span_several_pixels(norm):
    images, threat = torch.full((20, 3, 32, 32), 0.5), Threat(norm, EPS)
    change = block_attack(images, threat, np.random.default_rng(0)) - images
    assert threat.distance(images + change, images).tolist() == pytest.approx([EPS] * 20, rel=1e-3)
    alike = torch.maximum(*((change.diff(dim=axis) == 0).float().mean((1, 2, 3)) for axis in (2, 3)))
    assert alike.min() > 0.2
