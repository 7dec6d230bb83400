"""MOVED to models.loading."""

import sys

import unperturb.models.loading as _moved
from unperturb.models.loading import *  # noqa: F403

sys.modules[__name__] = _moved
