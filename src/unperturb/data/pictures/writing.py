"""MOVED to data.encoding."""

import sys

import unperturb.data.encoding as _moved
from unperturb.data.encoding import *  # noqa: F403

sys.modules[__name__] = _moved
