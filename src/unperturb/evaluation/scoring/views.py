"""MOVED to evaluation.judge."""

import sys

import unperturb.evaluation.judge as _moved
from unperturb.evaluation.judge import *  # noqa: F403

sys.modules[__name__] = _moved
