"""Only tests/test_fuzz.py imports this."""

from unperturb.training.options import TrainDenoiserConfig

DenoiserSettings = TrainDenoiserConfig
