"""MOVED to data.decoding."""

from unperturb.data.decoding import *  # noqa: F403
from unperturb.data.encoding import as_written as as_written
from unperturb.data.encoding import encode_png as encode_png
