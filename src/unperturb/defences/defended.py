"""MOVED to defences.base."""

import sys

import unperturb.defences.base as _moved
from unperturb.defences.base import *  # noqa: F403

sys.modules[__name__] = _moved
