"""MOVED to evaluation.experiments.files."""

import sys

import unperturb.evaluation.experiments.files as _moved
from unperturb.evaluation.experiments.files import *  # noqa: F403

sys.modules[__name__] = _moved
