"""The processes that torchrun started, or this one alone. Each takes its rows of every batch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from unperturb.errors import UnperturbError
from unperturb.runtime.devices import choose_device


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process reads and writes the output folder, so hosts need not share one."""
        return self.rank == 0

    def rows(self, batch: int) -> range:
        if batch < self.size:
            raise UnperturbError(f"a batch of {batch} cannot be shared among {self.size} processes")
        return range(self.rank, batch, self.size)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with its sum over the processes."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def broadcast(self, content: bytes) -> bytes:
        """The main process's `content`, in every process."""
        if self.size == 1:
            return content
        length = torch.tensor([len(content)], device=self.device)
        distributed.broadcast(length, 0)
        sent = bytearray(content if self.is_main else int(length)) + b"\0"  # torch refuses an empty buffer
        message = torch.frombuffer(sent, dtype=torch.uint8).to(self.device)
        distributed.broadcast(message, 0)
        return message[:-1].cpu().numpy().tobytes()


@contextmanager
def join_group(device: str | None) -> Iterator[ProcessGroup]:
    chosen = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(chosen)
        return
    if chosen.type == "cuda":
        chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(chosen)
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(chosen, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
