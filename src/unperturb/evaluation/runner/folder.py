"""MOVED to evaluation.folder."""

import sys

import unperturb.evaluation.folder as _moved
from unperturb.evaluation.folder import *  # noqa: F403

sys.modules[__name__] = _moved
