"""Only tests/test_fuzz.py imports this."""

from pathlib import Path
from typing import Any

from unperturb.training.inputs import with_recipe


def training_settings(kind: Any, recipe: Path, flags: dict[str, Any]) -> Any:
    return with_recipe(kind(out="model", recipe=recipe, **flags))
