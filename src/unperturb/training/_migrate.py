"""Turns what an earlier release's training stored into today's form."""

from typing import Any

from unperturb.migrate import FIRST_NAMES, defaults_of

# Stands in a run's settings for a value that cannot be compared with today's. Any value but None matches it.
UNRECORDED = "unrecorded"


def upgraded_training(run: dict[str, Any]) -> dict[str, Any]:
    """A training's run.json."""
    if run["format_version"] != 1:
        return {"generator": "pcg64"} | run
    pinned = {name: f"{name}@1" for name in FIRST_NAMES}  # it knew models by name, and not by their weights
    settings = {"weight_decay": 0.02, "label_smoothing": 0.0, "architecture": "unet"} | run["settings"]
    settings["teacher"] = pinned.get(teacher := settings.get("teacher", ""), teacher) or None
    for name in [name for name in settings if name.startswith("data ")]:
        classifiers = [pinned.get(each, each) for each in settings[name]["classifiers"]]
        settings[name] = settings[name] | {"classifiers": classifiers}
    if settings["init"]:
        settings["init"] = UNRECORDED  # it was hashed in another way
        if "shift" in settings:  # a classifier, which now takes its size from that model
            settings["data 1"]["size"] = UNRECORDED
    # Without --init, training always started from random weights.
    kept = {"bundled": dict(defaults_of(1).bundled), "generator": "pcg64", "defaults": {"init": None}}
    return run | kept | {"settings": settings}


def upgraded_data_table(table: dict[str, Any]) -> dict[str, Any]:
    """A recipe's [[data]] table. The recipe on a classifier's card listed these defaults of a denoiser's too."""
    idle = {"classifiers": [], "victims": [], "resize": True}
    return {name: value for name, value in table.items() if (name, value) not in idle.items()}
