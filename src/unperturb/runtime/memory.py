"""How much memory this process could still take."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

# For each version of cgroups: its line in /proc/self/cgroup, its mount, the file of its limit, and the counter of
# the memory that cannot be reclaimed.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "anon"),
    (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def free_memory(device: torch.device, root: Path = Path("/")) -> int | None:
    """In bytes, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu":
        with suppress(OSError, ValueError):
            return min([1024 * _counter(root / "proc/meminfo", "MemAvailable:"), *_room_in_cgroups(root)])
    return None


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """A container or a cluster's job may have far less than its host, by a limit on any group above it."""
    groups = (root / "proc/self/cgroup").read_text()
    for line, mount, limit, used in _CGROUPS:
        for own in map(Path, re.findall(line, groups, re.MULTILINE)):
            for folder in (root / mount / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # it has no limit
                    yield int((folder / limit).read_text()) - _counter(folder / "memory.stat", used)


def _counter(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])
