"""MOVED to deploy.calibration."""

import sys

import unperturb.deploy.calibration as _moved
from unperturb.deploy.calibration import *  # noqa: F403

sys.modules[__name__] = _moved
