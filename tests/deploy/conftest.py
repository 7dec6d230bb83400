import functools
import gc

import pytest


@pytest.fixture(scope="module")
def quick_tracing():
    """Every trace would parse the exporter's 500 operators again, and collect garbage hundreds of times."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", functools.cache(onnxscript_apis.get_torchlib_ops))
        usual = gc.get_threshold()
        gc.set_threshold(200_000)
        yield
        gc.set_threshold(*usual)
