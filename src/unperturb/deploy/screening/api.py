"""MOVED to deploy.screen."""

import sys

import unperturb.deploy.screen as _moved
from unperturb.deploy.screen import *  # noqa: F403

sys.modules[__name__] = _moved
