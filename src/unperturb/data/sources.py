"""MOVED to data.loading."""

import sys

import unperturb.data.loading as _moved
from unperturb.data.loading import *  # noqa: F403

sys.modules[__name__] = _moved
