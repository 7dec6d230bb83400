"""MOVED to tasks.classify."""

import sys

import unperturb.tasks.classify as _moved
from unperturb.tasks.classify import *  # noqa: F403

sys.modules[__name__] = _moved
