"""MOVED to defences.building."""

import sys

import unperturb.defences.building as _moved
from unperturb.defences.building import *  # noqa: F403

sys.modules[__name__] = _moved
