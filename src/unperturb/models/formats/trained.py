"""The folder of a model that `train` made: config.json and model.safetensors."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor, nn

from unperturb._util.checked import setting_error
from unperturb._util.files import atomic_write, expand_home, write_json
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.architectures.by_name import (
    USUAL_DENOISER,
    Blocks,
    Copies,
    DenoiserArchitecture,
    Preconditioning,
    RemoverGain,
    RemoverLimit,
    Side,
    SigmaFactors,
    Widths,
    build_classifier,
    build_denoiser,
)
from unperturb.models.architectures.classifier import Preprocessing
from unperturb.models.architectures.unet import Remover, WithRemover
from unperturb.models.formats.bundled import is_bundled
from unperturb.models.formats.pretrained import Pretrained
from unperturb.models.formats.specs import Repository
from unperturb.purify.denoisers import EDMDenoiser, Preconditioned, VEDenoiser, VPDenoiser
from unperturb.purify.tiling import Windowed
from unperturb.runtime.precision import Frozen

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CHECKPOINT, RECORD = "config.json", "model.safetensors", "checkpoint.pt", "training.json"

_TIME_SCALES = {"edm": 1.0, "vp": 1 / 250, "ve": 1 / 4}
_LARGEST_TILE = 384


class _Config(pydantic.BaseModel, frozen=True):
    library: Literal["unperturb"] = "unperturb"
    format_version: int = FORMAT_VERSION
    kind: str
    channels: Literal[1, 3]


class DenoiserConfig(_Config, frozen=True):
    """`sigma` is the level that it was trained to be used at, in one step, and `copies` how many to average.

    `remover` has the widths of its remover, if it has one. `remover_gain` times its estimate is subtracted,
    but from no pixel more than `remover_limit` grey levels.
    `sigma_factors` scale sigma for an image in which the remover finds nothing, and for any other.
    """

    kind: str = "denoiser"
    architecture: DenoiserArchitecture = USUAL_DENOISER
    widths: Widths
    blocks: Blocks
    preconditioning: Preconditioning
    sigma: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    copies: Copies = 1
    remover: Widths | None = None
    remover_gain: RemoverGain = 2
    remover_limit: RemoverLimit | None = None
    sigma_factors: SigmaFactors | None = None

    def suited_settings(self) -> dict[str, Any]:
        adaptive = {"adaptive": True} if self.sigma_factors else {}
        removal = {"remover": self.remover_gain, **adaptive} if self.remover else {}
        return {} if self.sigma is None else {"sigma": self.sigma, "copies": self.copies, **removal}

    @pydantic.model_validator(mode="after")
    def _blocks_for_each_width(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise UnperturbError("widths and blocks must each have one number a level")
        return self

    def network(self) -> nn.Module:
        sizes = self.model_dump(include={"channels", "widths", "blocks"})
        network = build_denoiser(self.architecture, time_scale=_TIME_SCALES[self.preconditioning], **sizes)
        return WithRemover(network, Remover(self.channels, self.remover)) if self.remover else network

    def preconditioned(self, network: nn.Module) -> Preconditioned:
        if self.preconditioning == "edm":
            return EDMDenoiser(network, sigma_data=0.5, prediction="epsilon")
        return VPDenoiser(network) if self.preconditioning == "vp" else VEDenoiser(network)


class ClassifierConfig(_Config, frozen=True):
    """`labels` is None where the data only numbered its classes."""

    kind: str = "classifier"
    architecture: str
    size: Side
    classes: Annotated[int, Field(ge=2)]
    labels: tuple[str, ...] | None

    @pydantic.model_validator(mode="after")
    def _a_label_a_class(self) -> Self:
        if self.labels is not None and len(self.labels) != self.classes:
            raise UnperturbError(f"there are {len(self.labels)} labels for {self.classes} classes")
        return self

    def network(self) -> nn.Module:
        return build_classifier(self.architecture, classes=self.classes, channels=self.channels, size=self.size)

    def preprocessing(self) -> Preprocessing:
        mean, std = [0.5] * self.channels, [0.25] * self.channels
        return Preprocessing(size=(self.size, self.size), resize=self.size, mean=mean, std=std)


Config = TypeVar("Config", DenoiserConfig, ClassifierConfig)


class _Noiseless(nn.Module):
    """A network of images alone, in the form that tiling takes."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, _sigma: Tensor) -> Tensor:
        return self.network(x)


class _TrainedRemover(Windowed):
    def __init__(self, network: nn.Module, channels: int) -> None:
        super().__init__(_Noiseless(network), _LARGEST_TILE, channels)

    def forward(self, x: Tensor, sigma: float | Tensor = 0.0) -> Tensor:
        return super().forward(x, sigma)


class _TrainedDenoiser(Windowed):
    def __init__(self, config: DenoiserConfig, network: nn.Module, remover: nn.Module | None) -> None:
        super().__init__(config.preconditioned(network), _LARGEST_TILE, config.channels)
        self.suited_settings = config.suited_settings()
        self.remover = None if remover is None else _TrainedRemover(remover, config.channels)
        self._sigma_factors, self._remover_limit = config.sigma_factors, config.remover_limit

    def fingerprint_settings(self) -> dict[str, Any]:
        removal = {"sigma_factors": self._sigma_factors, "remover_limit": self._remover_limit}
        return super().fingerprint_settings() | {name: value for name, value in removal.items() if value}

    def sigma_factors(self, _x: Tensor) -> tuple[float, float]:
        return self._sigma_factors or (1, 1)

    def remover_limit(self, _x: Tensor) -> float | None:
        return self._remover_limit


def is_trained(repository: Repository) -> bool:
    if (repository.folder / CHECKPOINT).exists() and not (repository.folder / CONFIG).exists():
        raise UnperturbError("its training has not finished: run the same train command again")
    return (repository.config(CONFIG) or {}).get("library") == "unperturb"


def read_config(folder: Path, kind: type[Config]) -> Config:
    with explained(f"read its {CONFIG}"), foreign_code():
        stored: dict[str, Any] = dict(json.loads((folder / CONFIG).read_bytes()))
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise UnperturbError(f"its format_version is {version!r}, and this unperturb reads {FORMAT_VERSION}")
    if stored.get("kind") != (wanted := kind.model_fields["kind"].default):
        raise UnperturbError(f"it is a {stored.get('kind')}, not a {wanted}")
    try:
        return kind.model_validate(stored)
    except pydantic.ValidationError as error:
        raise UnperturbError(f"in its {CONFIG}, {setting_error(error)}") from None


def read_network(folder: Path, config: DenoiserConfig | ClassifierConfig) -> nn.Module:
    with torch.device("meta"):  # so that a config cannot ask for more memory than its weights take
        network = config.network()
    with explained(f"read its {WEIGHTS}", safetensors.SafetensorError):
        stored = safetensors.torch.load_file(folder / WEIGHTS)
    shapes = [{name: value.shape for name, value in each.items()} for each in (stored, network.state_dict())]
    if shapes[0] != shapes[1]:
        raise UnperturbError(f"its {WEIGHTS} does not hold the network that its {CONFIG} describes")
    network.load_state_dict(stored, assign=True)
    return network.float()


def save_trained(folder: Path, config: DenoiserConfig | ClassifierConfig, network: nn.Module) -> None:
    """Matrices are kept in float16, which halves the file. The config comes last: it marks the model as whole."""
    weights = {name: value.half() if value.ndim > 1 else value for name, value in network.state_dict().items()}
    with atomic_write(folder / WEIGHTS) as file:
        file.write(safetensors.torch.save({name: value.cpu().contiguous() for name, value in weights.items()}))
    write_json(folder / CONFIG, config.model_dump())


def load_trained_denoiser(repository: Repository, dtype: torch.dtype, device: torch.device) -> nn.Module:
    config = read_config(repository.folder, DenoiserConfig)
    network = read_network(repository.folder_with(WEIGHTS), config)
    frozen = partial(Frozen, dtype=dtype, device=device, channels_last=device.type == "cpu")
    if isinstance(network, WithRemover):
        return _TrainedDenoiser(config, frozen(network.denoising), frozen(network.remover))
    return _TrainedDenoiser(config, frozen(network), None)


def load_trained_classifier(repository: Repository) -> Pretrained:
    config = read_config(repository.folder, ClassifierConfig)
    return Pretrained(read_network(repository.folder_with(WEIGHTS), config), config.preprocessing(), config.labels)


def trained_on(spec: object) -> list[str]:
    """The identities of the data sets behind a model in a local folder, if it has kept its record."""
    if (
        not isinstance(spec, str | Path)
        or is_bundled(spec)
        or not os.path.isfile(path := expand_home(spec) / RECORD)
    ):
        return []
    with explained(f"read {path}", ValueError, AttributeError, TypeError):
        return list(json.loads(path.read_bytes()).get("trained_on", ()))
