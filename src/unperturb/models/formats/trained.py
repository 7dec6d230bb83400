"""MOVED to models.trained."""

import sys

import unperturb.models.trained as _moved
from unperturb.models.trained import *  # noqa: F403

sys.modules[__name__] = _moved
