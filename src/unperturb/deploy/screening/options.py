"""MOVED to deploy.options."""

import sys

import unperturb.deploy.options as _moved
from unperturb.deploy.options import *  # noqa: F403

sys.modules[__name__] = _moved
