"""Replays a function of tensors as a CUDA graph, which removes its kernels' launch overhead."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from logging import getLogger
from weakref import WeakSet

import torch
from torch import Tensor

logger = getLogger(__name__)


class _CaptureContext:
    """Shared by the graphs that replay on one stream. They never overlap, so they share memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.lock = torch.cuda.Stream(device), threading.Lock()
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @contextmanager
    def use_side_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.stream.device)
        with self.lock:
            self.stream.wait_stream(current)
            try:
                with torch.cuda.stream(self.stream):
                    yield
            finally:
                current.wait_stream(self.stream)

    def capture_graph(self, call: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self.graphs), None)
        pool = None if sibling is None else sibling.pool()
        torch.cuda.empty_cache()  # The graph's memory pool cannot reuse the eager calls' blocks.
        # Other threads may allocate pinned memory or run their own work meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            call()
        finally:
            graph.capture_end()
        self.graphs.add(graph)
        return graph


@cache
def _get_capture_context(stream: torch.cuda.Stream) -> _CaptureContext:
    return _CaptureContext(stream.device)


class GraphCache:
    """One graph per key, of a function that acts only by updating its state in place.

    A key's first call is eager, and compiles the kernels. Its second call runs both eagerly and as
    a new graph, which is kept only if the two results are identical.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._inputs: dict[int, Tensor] = {}
        self._is_disabled = False

    def run(
        self,
        key: Hashable,
        function: Callable[..., object],
        inputs: tuple[Tensor, ...],
        get_state: Callable[[], list[Tensor]],
    ) -> None:
        """Call `function(*inputs)`. The shapes of `inputs` must be the same in every call."""
        if self._is_disabled:
            function(*inputs)
            return
        call = partial(function, *self._copy_inputs(inputs))
        if (graph := self._graphs.get(key)) is not None:
            graph.replay()
            return
        context = _get_capture_context(torch.cuda.current_stream(inputs[0].device))
        with context.use_side_stream():
            if key in self._graphs:
                self._graphs[key] = self._run_and_capture(call, get_state(), context)
            else:
                call()
                self._graphs[key] = None

    def _copy_inputs(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        """A tensor that is passed twice is copied once."""
        copies: dict[int, Tensor] = {}
        for index, tensor in enumerate(inputs):
            if id(tensor) not in copies:
                if index not in self._inputs:
                    self._inputs[index] = tensor.new_empty(tensor.shape)
                copies[id(tensor)] = self._inputs[index].copy_(tensor)
        return [copies[id(tensor)] for tensor in inputs]

    def _run_and_capture(
        self, call: Callable[[], object], state: list[Tensor], context: _CaptureContext
    ) -> torch.cuda.CUDAGraph | None:
        """Whatever happens to the graph, `state` ends as after one eager `call`."""
        initial = [tensor.to("cpu", copy=True) for tensor in state]
        call()
        expected = [tensor.to("cpu", copy=True) for tensor in state]
        try:
            graph = context.capture_graph(call)
            _restore_tensors(state, initial)
            graph.replay()
            if not all(map(torch.equal, (tensor.cpu() for tensor in state), expected)):
                raise ArithmeticError("The replayed step differs from the eager one.")
        except Exception as error:
            self._is_disabled = True
            logger.warning("CUDA graph capture failed, so steps run eagerly instead: %r", error)
            return None
        finally:
            _restore_tensors(state, expected)
        return graph


def _restore_tensors(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
