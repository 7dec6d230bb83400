"""MOVED to models.downloads."""

import sys

import unperturb.models.downloads as _moved
from unperturb.models.downloads import *  # noqa: F403

sys.modules[__name__] = _moved
