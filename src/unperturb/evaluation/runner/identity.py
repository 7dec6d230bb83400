"""MOVED to identity."""

import sys

import unperturb.identity as _moved
from unperturb.identity import *  # noqa: F403

sys.modules[__name__] = _moved
