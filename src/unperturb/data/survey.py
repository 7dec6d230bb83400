"""MOVED to data.source."""

import sys

import unperturb.data.source as _moved
from unperturb.data.source import *  # noqa: F403

sys.modules[__name__] = _moved
