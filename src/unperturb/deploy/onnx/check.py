"""MOVED to deploy.onnx.export."""

import sys

import unperturb.deploy.onnx.export as _moved
from unperturb.deploy.onnx.export import *  # noqa: F403

sys.modules[__name__] = _moved
