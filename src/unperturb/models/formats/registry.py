"""MOVED to models.specs."""

import sys

import unperturb.models.specs as _moved
from unperturb.models.specs import *  # noqa: F403

sys.modules[__name__] = _moved
