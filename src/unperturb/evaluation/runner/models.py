"""MOVED to evaluation.models."""

import sys

import unperturb.evaluation.models as _moved
from unperturb.evaluation.models import *  # noqa: F403

sys.modules[__name__] = _moved
