"""MOVED to models.paper_denoisers."""

import sys

import unperturb.models.paper_denoisers as _moved
from unperturb.models.paper_denoisers import *  # noqa: F403

sys.modules[__name__] = _moved
