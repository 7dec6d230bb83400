"""MOVED to attacks.registry."""

import sys

import unperturb.attacks.registry as _moved
from unperturb.attacks.registry import *  # noqa: F403

sys.modules[__name__] = _moved
