"""The packages that only some features need."""

from importlib.util import find_spec

from unperturb._util.errors import UnperturbError


def require_extra(extra: str, *modules: str, feature: str) -> None:
    """Names the install command, before an import fails with a traceback."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UnperturbError(f'{feature} needs {missing[0]}: pip install "unperturb[{extra}]"')
