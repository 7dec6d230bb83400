"""MOVED to models.clip."""

import sys

import unperturb.models.clip as _moved
from unperturb.models.clip import *  # noqa: F403

sys.modules[__name__] = _moved
