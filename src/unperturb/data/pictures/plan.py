"""MOVED to data.folders."""

import sys

import unperturb.data.folders as _moved
from unperturb.data.folders import *  # noqa: F403

sys.modules[__name__] = _moved
