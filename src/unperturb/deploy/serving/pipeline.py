"""MOVED to deploy.pipeline."""

import sys

import unperturb.deploy.pipeline as _moved
from unperturb.deploy.pipeline import *  # noqa: F403

sys.modules[__name__] = _moved
