"""MOVED to training.job."""

import sys

import unperturb.training.job as _moved
from unperturb.training.job import *  # noqa: F403

sys.modules[__name__] = _moved
