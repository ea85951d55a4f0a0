"""All that the engine asks of CUDA. The CPU stands in for it, so that the code above runs anywhere."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Usage:
    """A device's memory, in bytes."""

    total: int
    free: int
    held: int  # by this engine
    peak: int  # the most that tensors took, above what they take now, since the last reading


class Device:
    name = "the CPU"
    target = torch.device("cpu")
    processors = 1
    has_own_memory = False

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Never waits for the device."""
        return self._staged(array).to(self.target, non_blocking=True)

    def upload_into(self, buffer: Tensor, array: NDArray[Any]) -> None:
        buffer[: len(array)].copy_(self._staged(array), non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Waits for all the work that was queued."""
        return tensor

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Returns what repeats `work` on the same buffers."""
        return work

    def pin(self, owner: object, memory: Tensor) -> None:
        """Page-locks host memory for as long as `owner` lives."""

    def reserve(self, size: int) -> Tensor:
        """Takes this many bytes in one piece. Once it is dropped, later tensors are cut from it."""
        return torch.empty(size, dtype=torch.uint8, device=self.target)

    def release_unused(self) -> None:
        """Hands freed tensors' memory back to the driver."""

    def usage(self) -> Usage:
        raise NotImplementedError("only a device with its own memory is measured this way")

    def _staged(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)


class CudaDevice(Device):
    has_own_memory = True

    def __init__(self, index: int) -> None:
        self.target = torch.device("cuda", index)
        torch.cuda.set_device(self.target)
        properties = torch.cuda.get_device_properties(self.target)
        self.name = f"{self.target} ({properties.name})"
        self.processors = properties.multi_processor_count
        self._free_at_start = torch.cuda.mem_get_info(self.target)[0]
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(self.target)

    def download(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        torch.cuda.current_stream(self.target).synchronize()
        return host

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        # Compiling a kernel and setting up cuBLAS or NCCL can't be captured, so a plain run goes first.
        torch.cuda.synchronize(self.target)
        with torch.cuda.stream(self._capture_stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Graphs never overlap, so they share one pool. NCCL's watchdog thread calls CUDA meanwhile.
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
            work()
        return graph.replay

    def pin(self, owner: object, memory: Tensor) -> None:
        # Registered in place, because torch rounds its own pinned allocations up to a power of two.
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise MemoryError(f"CUDA error {code} on pinning {memory.nbytes >> 20} MiB of host memory")

        def unpin() -> None:
            torch.cuda.synchronize(self.target)
            runtime.cudaHostUnregister(memory.data_ptr())

        weakref.finalize(owner, unpin).atexit = False

    def release_unused(self) -> None:
        torch.cuda.empty_cache()

    def usage(self) -> Usage:
        torch.cuda.synchronize(self.target)
        peak = torch.cuda.max_memory_allocated(self.target) - torch.cuda.memory_allocated(self.target)
        self.release_unused()
        torch.cuda.reset_peak_memory_stats(self.target)
        free, total = torch.cuda.mem_get_info(self.target)
        # The driver also sees what torch doesn't: kernels' code, graphs and NCCL's buffers.
        held = max(torch.cuda.memory_reserved(self.target), self._free_at_start - free)
        return Usage(total, free, held, peak)

    def _staged(self, array: NDArray[Any]) -> Tensor:
        # Torch keeps these pinned buffers, and reuses each one only after the copy from it is done.
        return torch.from_numpy(array).pin_memory()
