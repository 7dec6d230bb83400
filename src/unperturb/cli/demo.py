"""MOVED to cli.deploy."""

import sys

import unperturb.cli.deploy as _moved
from unperturb.cli.deploy import *  # noqa: F403

sys.modules[__name__] = _moved
