"""MOVED to deploy.models."""

import sys

import unperturb.deploy.models as _moved
from unperturb.deploy.models import *  # noqa: F403

sys.modules[__name__] = _moved
