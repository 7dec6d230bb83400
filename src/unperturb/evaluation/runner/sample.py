"""MOVED to evaluation.sample."""

import sys

import unperturb.evaluation.sample as _moved
from unperturb.evaluation.sample import *  # noqa: F403

sys.modules[__name__] = _moved
