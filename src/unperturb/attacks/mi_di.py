"""MOVED to attacks.ascent."""

import sys

import unperturb.attacks.ascent as _moved
from unperturb.attacks.ascent import *  # noqa: F403

sys.modules[__name__] = _moved
