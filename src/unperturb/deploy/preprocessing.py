"""Loads a command's method, and runs it on images that will be written or shown."""

from contextlib import nullcontext

from torch import Tensor, nn

from unperturb.defences.loading import build_preprocessor
from unperturb.deploy.options import DeployOptions
from unperturb.errors import UnperturbError, foreign_code
from unperturb.keys import Key
from unperturb.models.formats.classifiers import load_classifier
from unperturb.purify.preprocessor import Preprocessor

# From a command's config to its models.


def load_models(config: DeployOptions) -> tuple[Preprocessor, nn.Module | None]:
    """The method, and the classifier if there is one."""
    preprocessor = build_preprocessor(config.resolve(config.method), config.precision, config.device)
    if (spec := config.classifier_spec) is None:
        return preprocessor, None
    return preprocessor, load_classifier(spec, device=config.device, trust_code=config.trust_code)


# Runs a method on images that will be written or shown.


def preprocess(preprocessor: Preprocessor, images: Tensor, key: Key | None = None) -> Tensor:
    """Images in [0, 1], with the shape, dtype and device of `images`. Without a key, the noise is fresh."""
    with foreign_code() if preprocessor.runs_users_code else nullcontext():
        result = preprocessor(images, key=key)
    if preprocessor.random is not None:  # one of ours, which checks itself
        return result
    if result.shape != images.shape:
        raise UnperturbError(
            f"the method must return images of the shape {tuple(images.shape)}, not {tuple(result.shape)}"
        )
    if not result.is_floating_point():
        raise UnperturbError(f"the method must return floats in [0, 1], not {result.dtype}")
    if not result.isfinite().all():
        raise UnperturbError("the method gave NaN or infinity")
    return result.to(images).clamp(0, 1)
