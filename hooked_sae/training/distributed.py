"""Data parallelism. With one process every method does nothing, so the loop has no branches."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    """Whether this is one of several processes, under torchrun or in the user's process group."""
    return _has_group() or int(os.environ.get("WORLD_SIZE", 1)) > 1


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def use_training_context(device: torch.device) -> Iterator[None]:
    """Reset the modes that a notebook may have set, and select `device`, which NCCL uses."""
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


class DistributedContext:
    rank, world_size = 0, 1

    @staticmethod
    def from_environment(device: torch.device) -> "DistributedContext":
        """Join the user's process group or a new one under torchrun, if there is any."""
        if not is_distributed():
            return DistributedContext()
        if not _has_group():
            if device.type == "cuda":
                dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
            else:
                dist.init_process_group("gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if dist.get_backend() == "nccl" and device.type != "cuda":
            raise ValueError(
                f"The process group uses NCCL, which cannot train on {device}. Pass "
                'device="cuda", or start the group with the backend "cpu:gloo,cuda:nccl".'
            )
        return ProcessGroupContext()

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Sum each tensor over the ranks, in place."""

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""

    def gather_objects[T](self, value: T) -> list[T]:
        return [value]

    def gather_interleaved(self, sample: Tensor) -> Tensor:
        """Interleave the rows of all ranks' samples, so that any prefix draws evenly on them."""
        return sample

    def compute_tensors_on_main(
        self, function: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Like `run_on_main`, for tensors. They may be returned on the CPU."""
        return function()

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Run on rank 0, and return its result or raise its error on every rank."""
        return function()


class ProcessGroupContext(DistributedContext):
    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor, 0)

    def gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def gather_interleaved(self, sample: Tensor) -> Tensor:
        samples = self.gather_objects(
            sample.cpu()
        )  # A pickled tensor would load on its sender's GPU.
        row_count = min(map(len, samples))
        return (
            torch.stack([rows[:row_count] for rows in samples], 1).flatten(0, 1).to(sample.device)
        )

    def compute_tensors_on_main(
        self, function: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        return self.run_on_main(lambda: {name: tensor.cpu() for name, tensor in function().items()})

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.is_main_process:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
