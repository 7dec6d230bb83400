"""Classifiers whose files do not state their normalisation."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from unperturb import UnperturbError, evaluate, load_classifier
from unperturb.models.architectures.classifiers import WideResNet

pytestmark = pytest.mark.usefixtures("scratch_folder")


def standardised(x):
    return torch.stack([(image - image.mean()) / max(image.std(), 3072**-0.5) for image in x])


@pytest.mark.parametrize(
    ("spec", "classes", "stored", "normalise"),
    [
        ("Hendrycks2019Using.pt", 10, {}, lambda x: 2 * x - 1),
        ("Hendrycks2019Using.pt,mean=0,std=2", 10, {}, lambda x: x / 2),
        ("Wu2020Adversarial.pt", 10, {}, lambda x: x),
        (
            "Wu2020Adversarial.pt",
            100,
            {},
            lambda x: (
                (x.movedim(1, 3) - torch.tensor([0.5071, 0.4865, 0.4409])) / torch.tensor([0.2673, 0.2564, 0.2762])
            ).movedim(3, 1),
        ),
        ("Ding2020MMA.pt", 10, {}, standardised),
        ("any.pt", 10, {"mu": 0.25, "sigma": 0.125}, lambda x: 8 * x - 2),
    ],
)
def test_a_robustbench_file_is_normalised_as_its_class_does(spec, classes, stored, normalise):
    network, images = WideResNet(10, 1, classes).eval(), torch.rand(2, 3, 32, 32)
    images[1] = 0.5
    buffers = {name: torch.full((1, 3, 1, 1), value) for name, value in stored.items()}
    torch.save(network.state_dict() | buffers, spec.partition(",")[0])
    logits = load_classifier(spec)(images.requires_grad_())
    torch.testing.assert_close(logits, network(normalise(images)), atol=1e-4, rtol=0)
    assert torch.autograd.grad(logits.sum(), images)[0].isfinite().all()


@pytest.mark.parametrize(("options", "refused"), [("", True), (",mean=0.5,std=0.5", False), (",mean=0", True)])
def test_an_evaluation_names_the_normalisation_that_fits(options, refused):
    """The model tells dark from light by the sign of the mean, so it needs grey at zero."""
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 4, bias=False), torch.nn.Flatten())
    model[0].weight.data = torch.tensor([-1.0, 1.0]).reshape(2, 1, 1, 1).repeat(1, 1, 4, 4)
    torch.export.save(torch.export.export(model, (torch.rand(1, 1, 4, 4),)), "model.pt2")
    labels = np.arange(24) % 2
    np.savez(
        "data.npz",
        images=np.ones((24, 1, 4, 4), np.float32) * (0.3 + 0.4 * labels[:, None, None, None]),
        labels=labels,
    )
    cause = "50% of 24 clean images are answered rightly, and 100% in that way.*mean=0.5,std=0.5"
    with pytest.raises(UnperturbError, match=cause) if refused else nullcontext():
        evaluate("data.npz", f"model.pt2{options}", ["none"], ["none"], trust_code=True)
