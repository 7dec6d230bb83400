"""The config of `screen`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from unperturb._util.choices import choice_name
from unperturb._util.files import check_writable, expand_home, real_path
from unperturb.data.specs import check_data_spec
from unperturb.defences.methods import Method
from unperturb.defences.registry import AUTO, BARE, METHODS
from unperturb.errors import UnperturbError
from unperturb.evaluation.options import DATA, LARGEST_SIDE, RUN
from unperturb.options import CLASSIFIER_HELP, COUNT, DEFENCE, OR_OBJECT, MethodOptions, Range, completing, group
from unperturb.tasks.registry import TASKS

GATED = "gated"
THRESHOLDS = ("max_collapse", "max_correction")
TABLE_NAME, PAGE_NAME, SETTINGS_NAME = OUTPUTS = ("screen.csv", "screen.html", "settings.toml")
_CALIBRATING = ("false_alarms", "sensor_noise", "shortcut")
_GATE = group("Thresholds", 3)


@dataclass(frozen=True, kw_only=True)
class ScreenConfig(MethodOptions):
    command = "screen"

    classifier: Annotated[
        str, OR_OBJECT, DATA, Parameter(help=f"The model that may be under attack. {CLASSIFIER_HELP}")
    ]

    out: Annotated[Path | None, RUN]
    "The folder for screen.csv, a page of the flagged images, and settings.toml."

    clean: Annotated[str | None, OR_OBJECT, _GATE] = None
    """Images like the honest traffic that are known not to be attacked, as a folder or any --data of evaluate. They
    set the thresholds, and are required unless --method is a settings.toml from an earlier screen."""

    false_alarms: Annotated[float, Range(ge=1e-6, le=0.5), _GATE] = 0.02
    "The most that the chance of flagging an honest image may be. 0.02 needs 99 clean images."

    sensor_noise: Annotated[float, Range(ge=0, le=255), _GATE] = 0
    """The noise, in grey levels of 255, that honest images may have beyond that of the clean ones. Try 2. On
    photos, that lets some smooth attacks through."""

    shortcut: Annotated[float, Range(ge=0, le=1), _GATE] = 0
    """The share of honest images, from 0 to 1, to clear by the remover alone, with no purifying and no second pass
    of the model. It saves time, and misses weak attacks."""

    count: Annotated[int | None, COUNT, _GATE] = None
    "How many of the clean images to sample. By default 1,000, or more if the rate needs more."

    method: Annotated[
        str | None, OR_OBJECT, DEFENCE, completing([AUTO, *METHODS]), Parameter(alias="--settings")
    ] = None
    "The purifier, with any settings as in ddpm,steps=3, or a .toml file. By default auto."

    task: Annotated[
        str | None, DATA, completing(TASKS), Parameter(help=f"{TASKS.names()}. By default, a guess.")
    ] = None

    size: Annotated[str | None, OR_OBJECT, DATA] = None
    """The size at which images are screened: auto for the model's own, native for each image's, or a side in
    pixels. By default it is that of the screen which wrote the settings file, or else auto."""

    seed: Annotated[int, RUN] = 0
    "Seeds the sample and the purifier's noise. An attacker who knows it can look for a lucky draw."

    batch_size: Annotated[int | None, COUNT, RUN] = None
    "The images in one network call. By default 16 on a CPU and 128 on a GPU, or fewer if they are large."

    @property
    def gate(self) -> Method:
        """The method `gated`, as it was given or around the purifier that was."""
        method = self.resolve(self.method)
        if method.entry is METHODS[GATED]:
            return method
        if method.wraps_model or method.source == BARE:
            raise UnperturbError(
                f"screen needs a purifier or the settings of gated, and {method.source} is neither"
            )
        return replace(method, source=GATED, settings={"purifier": method.source, **method.settings})

    @property
    def screening_size(self) -> str:
        if self.size is not None:
            return str(self.size)
        return screened.size if (screened := self.gate.screened) else "auto"

    def check(self) -> None:
        super().check()
        if self.task is not None:
            TASKS.find(self.task)
        self.check_model(self.classifier, "classifier")
        self.check_method(self.method)
        size = self.screening_size
        if size not in ("auto", "native") and not (size.isdecimal() and 0 < float(size) <= LARGEST_SIDE):
            raise UnperturbError(f"size must be auto, native or a side of up to {LARGEST_SIDE}, not {size!r}")
        self._check_clean()

    def _check_clean(self) -> None:
        has_thresholds = self.gate.settings.keys() & {*THRESHOLDS}
        if self.clean is None and not has_thresholds:
            raise UnperturbError("screen needs --clean: images known not to be attacked, which set its thresholds")
        changed = any(getattr(self, name) != getattr(ScreenConfig, name) for name in _CALIBRATING)
        if self.clean is None and changed:
            raise UnperturbError(
                "--false-alarms, --sensor-noise and --shortcut set thresholds, so they need --clean"
            )
        if isinstance(self.clean, str | os.PathLike):
            check_data_spec(self.clean)

    def check_paths(self, paths: Sequence[Any]) -> None:
        """Those of the images to screen, and the folder to write."""
        for path in paths:
            check_data_spec(path)
        if self.out is None:
            return
        if (out := expand_home(self.out)).exists() and not out.is_dir():
            raise UnperturbError(f"--out must be a folder, and {out} is a file")
        if (out / SETTINGS_NAME).exists() and not (out / TABLE_NAME).exists():
            raise UnperturbError(f"{out} holds a {SETTINGS_NAME} that screen did not write: choose another --out")
        written = {real_path(out / name) for name in OUTPUTS}
        method = choice_name(self.method) if isinstance(self.method, str) else self.method
        for given in (*paths, self.clean, method):
            if isinstance(given, str | os.PathLike) and real_path(expand_home(given)) in written:
                raise UnperturbError(f"{given} is an input, and would be overwritten: choose another --out")
        check_writable(out)
