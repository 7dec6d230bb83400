"""MOVED to tasks.outputs."""

import sys

import unperturb.tasks.outputs as _moved
from unperturb.tasks.outputs import *  # noqa: F403

sys.modules[__name__] = _moved
