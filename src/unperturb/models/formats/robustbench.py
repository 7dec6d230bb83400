"""RobustBench's checkpoints whose normalisation is in their class and not in their file, by the file's name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from unperturb.models.formats.preprocessing_options import NORMALISATIONS
from unperturb.models.formats.pretrained import Pretrained

_Normalisation = Mapping[str, Sequence[float]]

_NONE: _Normalisation = {"mean": (0, 0, 0), "std": (1, 1, 1)}
_CENTRED: _Normalisation = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_AUGUSTIN: _Normalisation = {"mean": (0.4914, 0.482159, 0.446531), "std": (0.247032, 0.243485, 0.261588)}
# By name and number of classes: CIFAR-10 and CIFAR-100 have files of one name that differ in this.
_NORMALISATIONS: Mapping[tuple[str, int], _Normalisation] = {
    ("Augustin2020Adversarial", 10): _AUGUSTIN,
    ("Augustin2020Adversarial_34_10", 10): _AUGUSTIN,
    ("Augustin2020Adversarial_34_10_extra", 10): _AUGUSTIN,
    ("Chen2020Efficient", 10): NORMALISATIONS["cifar10"],
    ("Chen2020Efficient", 100): {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)},
    ("Engstrom2019Robustness", 10): {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)},
    ("Hendrycks2019Using", 10): _CENTRED,
    ("Hendrycks2019Using", 100): _CENTRED,
    ("Hendrycks2020AugMix_WRN", 10): _CENTRED,
    ("Hendrycks2020AugMix_WRN", 100): _CENTRED,
    ("Jia2022LAS-AT_70_16", 10): _NONE,  # which has the shapes of DiffPure's WRN-70-16
    ("Rice2020Overfitting", 10): NORMALISATIONS["cifar10"],
    ("Rony2019Decoupling", 10): {"mean": (0.491, 0.482, 0.447), "std": (0.247, 0.243, 0.262)},
    ("Wu2020Adversarial", 100): {"mean": (0.507075, 0.486549, 0.440918), "std": (0.267334, 0.256438, 0.27615)},
}
_STANDARDISES_EACH_IMAGE = "Ding2020MMA"


class _Standardised(nn.Module):
    """Gives its network each image with mean 0 and deviation 1. The floor keeps a plain image finite."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def fingerprint_settings(self) -> dict[str, bool]:
        return {"standardised": True}

    def forward(self, x: Tensor) -> Tensor:
        variance = x.var((1, 2, 3), keepdim=True).clamp_min(1 / x.shape[1:].numel())
        return self.network((x - x.mean((1, 2, 3), keepdim=True)) * variance.rsqrt())


def as_in_robustbench(model: Pretrained, path: Path, classes: int) -> Pretrained:
    """A file that has the name which RobustBench saves it under gets that model's normalisation."""
    if path.stem == _STANDARDISES_EACH_IMAGE:
        return model._replace(network=_Standardised(model.network))
    known = _NORMALISATIONS.get((path.stem, classes))
    if known is None:
        return model
    return model._replace(preprocessing=replace(model.preprocessing, mean=known["mean"], std=known["std"]))
