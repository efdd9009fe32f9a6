"""Hook registration on a model that several threads may share.

The package's internal forward passes are *isolated*: their hooks fire in no other thread, and they
ignore the hooks that other threads add. Hooks added outside an isolated pass, such as a splice's,
apply to the user's passes in every thread, as TransformerLens hooks do.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from hooked_sae.models import torch_internals
from hooked_sae.models.torch_internals import get_forward_hooks

HookFunction = Callable[[Tensor], Tensor | None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.hook_filters: dict[nn.Module, Callable[[int], bool]] = {}
        """Per model, the predicate on hook ids of this thread's innermost isolated pass."""


_thread_state = _ThreadState()
_thread_by_hook_id: dict[int, int] = {}
_lock = threading.RLock()
_isolated_pass_counts: Counter[nn.Module] = Counter()
_cleanup_stacks: dict[nn.Module, ExitStack] = {}


@contextmanager
def attach_hook(
    point: Any, function: HookFunction, run_last: bool = False, thread_local: bool = False
) -> Iterator[None]:
    """Run `function` on the tensor of hook point `point`, or on any module's output.

    With `run_last`, it also runs after hooks that are added later. With `thread_local`, or in an
    isolated pass, it runs only in the current thread.
    """
    thread_id = threading.get_ident()
    thread_local = thread_local or bool(_thread_state.hook_filters)

    def run_hook(tensor: Tensor, hook: Any = None) -> Tensor | None:
        if threading.get_ident() != thread_id and (thread_local or _thread_state.hook_filters):
            return None
        return function(tensor)

    def move_to_end(module: Any, _: Any) -> None:
        if hook_id in (hooks := get_forward_hooks(module)):
            hooks.move_to_end(hook_id)

    with ExitStack() as stack:
        hook_id = stack.enter_context(_register_hook(point, run_hook))
        if run_last:
            stack.enter_context(point.register_forward_pre_hook(move_to_end))
        yield


@contextmanager
def _register_hook(point: Any, function: HookFunction) -> Iterator[int]:
    if not hasattr(point, "add_hook"):
        with point.register_forward_hook(lambda _, __, output: function(output)) as handle:
            yield handle.id
        return
    # Only `add_hook` makes TransformerLens keep a norm's intermediates in the graph and put the
    # position axis before the head axis. A permanent hook survives the user's `reset_hooks`.
    with _lock:
        handle = point.add_hook(function, is_permanent=True)
        _thread_by_hook_id[handle.hook.id] = threading.get_ident()
    try:
        yield handle.hook.id
    finally:
        with _lock:
            handle.hook.remove()
            del _thread_by_hook_id[handle.hook.id]
            point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


def get_visible_hooks(root: nn.Module, points: Sequence[nn.Module]) -> dict[int, Any]:
    """Return by id the hooks on `points`, except other threads' and those isolation disables."""
    thread_id, accepts = threading.get_ident(), _thread_state.hook_filters.get(root)
    with _lock:
        return {
            hook_id: hook
            for point in points
            for hook_id, hook in list(get_forward_hooks(point).items())
            if _thread_by_hook_id.get(hook_id, thread_id) == thread_id
            and (accepts is None or accepts(hook_id))
        }


@contextmanager
def isolate_pass(
    root: nn.Module, points: Sequence[nn.Module], active_hook_ids: Collection[int]
) -> Iterator[None]:
    """Disable dropout in `root`. This thread runs only `active_hook_ids` and hooks that it adds."""
    outer_filters, first_id = _thread_state.hook_filters, torch_internals.get_next_hook_id()

    def is_active(hook_id: int) -> bool:
        is_local = hook_id >= first_id and _thread_by_hook_id.get(hook_id) == threading.get_ident()
        return is_local or hook_id in active_hook_ids

    with _lock:
        if not _isolated_pass_counts[root]:
            _cleanup_stacks[root] = _prepare_model(root, points)
        _isolated_pass_counts[root] += 1
    try:
        _thread_state.hook_filters = outer_filters | {root: is_active}
        yield
    finally:
        _thread_state.hook_filters = outer_filters
        with _lock:
            _isolated_pass_counts[root] -= 1
            if not _isolated_pass_counts[root]:
                del _isolated_pass_counts[root]
                _cleanup_stacks.pop(root).close()


def _prepare_model(root: nn.Module, points: Sequence[nn.Module]) -> ExitStack:
    """Set eval mode and install the hook filters. Closing the returned stack undoes both."""
    stack = ExitStack()
    for module in root.modules():
        if module.training:
            module.training = False
            stack.callback(setattr, module, "training", True)
    for point in set(points):
        torch_internals.filter_forward_hooks(
            point, lambda: _thread_state.hook_filters.get(root), stack
        )
    return stack
