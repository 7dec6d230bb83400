"""The folder of a model that `train` made, as it did the bundled ones: config.json and model.safetensors."""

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
from unperturb._util.choices import choice_name
from unperturb._util.files import atomic_write, expand_home, write_json
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.migrate import MODEL_FORMAT_VERSION, upgraded_model_config
from unperturb.models import specs
from unperturb.models.architectures import by_name
from unperturb.models.architectures.unet import Remover, WithRemover
from unperturb.models.classifier import Preprocessing, Pretrained
from unperturb.models.specs import Repository, by_size, is_bundled, is_trained
from unperturb.purify.denoisers import EDMDenoiser, Preconditioned, VEDenoiser, VPDenoiser
from unperturb.purify.tiling import BySize, Windowed
from unperturb.runtime.precision import Frozen

CONFIG, WEIGHTS, CHECKPOINT, RECORD = specs.CONFIG, "model.safetensors", specs.CHECKPOINT, "training.json"

_TIME_SCALES = {"edm": 1.0, "vp": 1 / 250, "ve": 1 / 4}
_LARGEST_TILE = 384


class _Config(pydantic.BaseModel, frozen=True):
    library: Literal["unperturb"] = "unperturb"
    format_version: int = MODEL_FORMAT_VERSION
    kind: str
    channels: Literal[1, 3]


class DenoiserConfig(_Config, frozen=True):
    """`sigma` is the level that it was trained to be used at, in one step, and `copies` how many to average.

    `remover` has the widths of its remover, if it has one. `remover_gain` times its estimate is subtracted,
    but from no pixel more than `remover_limit` grey levels.
    `sigma_factors` scale sigma for an image in which the remover finds nothing, and for any other.
    `by_exposure` is whether `auto` keeps that noise in proportion to a picture's exposure.
    """

    kind: str = "denoiser"
    architecture: by_name.DenoiserArchitecture = by_name.USUAL_DENOISER
    widths: by_name.Widths
    blocks: by_name.Blocks
    preconditioning: by_name.Preconditioning
    sigma: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    copies: by_name.Copies = 1
    remover: by_name.Widths | None = None
    remover_gain: by_name.RemoverGain = 2
    remover_limit: by_name.RemoverLimit | None = None
    sigma_factors: by_name.SigmaFactors | None = None
    by_exposure: bool = False

    def suited_settings(self) -> dict[str, Any]:
        wanted = {
            "remover": self.remover and self.remover_gain,
            "adaptive": bool(self.remover and self.sigma_factors),
            "by_exposure": self.by_exposure,
        }
        stated = {name: value for name, value in wanted.items() if value}
        return {} if self.sigma is None else {"sigma": self.sigma, "copies": self.copies, **stated}

    @pydantic.model_validator(mode="after")
    def _blocks_for_each_width(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise UnperturbError("widths and blocks must each have one number a level")
        return self

    def network(self) -> nn.Module:
        build = by_name.DENOISER_ARCHITECTURES.find(self.architecture).load()
        network = build(self.channels, self.widths, self.blocks, _TIME_SCALES[self.preconditioning])
        return WithRemover(network, Remover(self.channels, self.remover)) if self.remover else network

    def preconditioned(self, network: nn.Module) -> Preconditioned:
        if self.preconditioning == "edm":
            return EDMDenoiser(network, sigma_data=0.5, prediction="epsilon")
        return VPDenoiser(network) if self.preconditioning == "vp" else VEDenoiser(network)


class ClassifierConfig(_Config, frozen=True):
    """`labels` is None where the data only numbered its classes."""

    kind: str = "classifier"
    architecture: str
    size: by_name.Side
    classes: Annotated[int, Field(ge=2)]
    labels: tuple[str, ...] | None

    @pydantic.model_validator(mode="after")
    def _a_label_a_class(self) -> Self:
        if self.labels is not None and len(self.labels) != self.classes:
            raise UnperturbError(f"there are {len(self.labels)} labels for {self.classes} classes")
        return self

    def network(self) -> nn.Module:
        return by_name.build_classifier(self.architecture, self.classes, self.channels, self.size)

    def preprocessing(self) -> Preprocessing:
        mean, std = [0.5] * self.channels, [0.25] * self.channels
        return Preprocessing(size=(self.size, self.size), resize=self.size, mean=mean, std=std)


Config = TypeVar("Config", DenoiserConfig, ClassifierConfig)


def save_trained(folder: Path, config: DenoiserConfig | ClassifierConfig, network: nn.Module) -> None:
    """Matrices are kept in float16, which halves the file. The config comes last: it marks the model as whole."""
    weights = {name: value.half() if value.ndim > 1 else value for name, value in network.state_dict().items()}
    with atomic_write(folder / WEIGHTS) as file:
        file.write(safetensors.torch.save({name: value.cpu().contiguous() for name, value in weights.items()}))
    write_json(folder / CONFIG, config.model_dump())


def read_config(folder: Path, kind: type[Config]) -> Config:
    with explained(f"read its {CONFIG}"), foreign_code():
        stored = dict(json.loads((folder / CONFIG).read_bytes()))
    stored = upgraded_model_config(stored)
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


def trained_on(spec: object) -> list[str]:
    """The identities of the data sets behind a model in a local folder, if it has kept its record."""
    if isinstance(spec, str) and not os.path.exists(spec):
        spec = choice_name(spec)
    if (
        not isinstance(spec, str | Path)
        or is_bundled(spec)
        or not os.path.isfile(path := expand_home(spec) / RECORD)
    ):
        return []
    with explained(f"read {path}", ValueError, AttributeError, TypeError):
        return list(json.loads(path.read_bytes()).get("trained_on", ()))


def read_classifier(repository: Repository) -> Pretrained:
    config = read_config(repository.folder, ClassifierConfig)
    return Pretrained(read_network(repository.folder_with(WEIGHTS), config), config.preprocessing(), config.labels)


def refuse_lone_weights(path: Path) -> None:
    """Our own WideResNets name their tensors as RobustBench's do, and would load with the wrong normalisation."""
    if path.name == WEIGHTS and is_trained(Repository(path.parent)):
        raise UnperturbError("it is part of a model that train made: give its folder")


def stored_settings(repository: Repository) -> dict[str, Any]:
    """The `suited_settings` of a denoiser, without reading its weights."""
    pair = by_size(repository)
    return pair.settings if pair else read_config(repository.folder, DenoiserConfig).suited_settings()


def load_denoiser(repository: Repository, dtype: torch.dtype, device: torch.device) -> nn.Module:
    if pair := by_size(repository):
        small, large = (load_denoiser(each, dtype, device) for each in (pair.small, pair.large))
        return BySize(small, large, pair.largest_small, pair.settings)
    config = read_config(repository.folder, DenoiserConfig)
    network = read_network(repository.folder_with(WEIGHTS), config)
    frozen = partial(Frozen, dtype=dtype, device=device, channels_last=device.type == "cpu")
    if isinstance(network, WithRemover):
        return _TrainedDenoiser(config, frozen(network.denoising), frozen(network.remover))
    return _TrainedDenoiser(config, frozen(network), None)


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


class _TrainedRemover(Windowed):
    def __init__(self, network: nn.Module, channels: int) -> None:
        super().__init__(_Noiseless(network), _LARGEST_TILE, channels)

    def forward(self, x: Tensor, sigma: float | Tensor = 0.0) -> Tensor:
        return super().forward(x, sigma)


class _Noiseless(nn.Module):
    """A network of images alone, in the form that tiling takes."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, _sigma: Tensor) -> Tensor:
        return self.network(x)
