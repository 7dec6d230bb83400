"""MOVED to data.decoding."""

import sys

import unperturb.data.decoding as _moved
from unperturb.data.decoding import *  # noqa: F403

sys.modules[__name__] = _moved
