"""MOVED to models.classifier."""

import sys

import unperturb.models.classifier as _moved
from unperturb.models.classifier import *  # noqa: F403

sys.modules[__name__] = _moved
