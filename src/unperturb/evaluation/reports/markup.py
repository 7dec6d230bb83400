"""MOVED to evaluation.reports.documents."""

import sys

import unperturb.evaluation.reports.documents as _moved
from unperturb.evaluation.reports.documents import *  # noqa: F403

sys.modules[__name__] = _moved
