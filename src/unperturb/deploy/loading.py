"""From a command's config to its models."""

from torch import nn

from unperturb.config.deploy import DeployOptions
from unperturb.defences.loading import build_preprocessor
from unperturb.defences.preprocessor import Preprocessor
from unperturb.models.formats.classifiers import load_classifier


def load_models(config: DeployOptions) -> tuple[Preprocessor, nn.Module | None]:
    """The method, and the classifier if there is one."""
    preprocessor = build_preprocessor(config.resolve(config.method), config.precision, config.device)
    if (spec := config.classifier_spec) is None:
        return preprocessor, None
    return preprocessor, load_classifier(spec, device=config.device, trust_code=config.trust_code)
