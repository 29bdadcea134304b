"""Connects the guard to torch, from 2.1 on. No error of the guard's own reaches the job.

The cap must be set before the job's first allocation, so a few of torch's functions are wrapped. A thread then keeps
it up to date, and finds the cards that the process has begun to use in other ways.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import reporting
from .process import ProcessGuard

_LOCK_TIMEOUT_S = 5.0


def attach(torch: Any) -> None:
    """Wrap the functions of a torch that has just been imported. One that was built without CUDA is left alone."""
    if hasattr(getattr(torch, "_C", None), "_cuda_setMemoryFraction"):
        _Hooks(torch).install()


class _Hooks:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._lazy_init = torch.cuda._lazy_init
        self._set_fraction = torch._C._cuda_setMemoryFraction
        self._reset()

    def _reset(self) -> None:
        """Start afresh, as a forked child must: it has neither the thread nor the parent's GPU memory."""
        self._guard: ProcessGuard | None = None
        self._lock = threading.Lock()
        self._lock_holder: int | None = None
        self._capturing: set[int] = set()
        self._selected: set[object] = set()
        self._has_stopped = False

    def install(self) -> None:
        cuda, native = self._torch.cuda, self._torch._C
        self._wrap(cuda, "_lazy_init", after=self._after_init)
        self._wrap_set_device()
        # Not torch's out-of-memory observer: cudaMallocAsync has none, and some releases give every card but the first
        # an empty one, whose call then takes the place of the job's error.
        self._wrap(cuda.OutOfMemoryError, "__init__", after=lambda guard, *_: guard.note_oom())
        self._wrap(native, "_cuda_setMemoryFraction", after=self._after_own_fraction)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            self._wrap(native, name, before=lambda guard, *_: guard.measure())
        self._wrap(cuda.CUDAGraph, "capture_begin", before=self._before_capture, failed=self._after_capture)
        for name in ("capture_end", "capture_end_pre"):
            self._wrap(cuda.CUDAGraph, name, after=self._after_capture, failed=self._after_capture)
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._finish)

    def _wrap(
        self,
        owner: object,
        name: str,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
        failed: Callable[..., None] | None = None,
    ) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*arguments: object, **options: object) -> object:
            if before:
                self._run(before, *arguments)
            try:
                result = original(*arguments, **options)
            except BaseException:
                if failed:
                    self._run(failed, *arguments)
                raise
            if after:
                self._run(after, *arguments)
            return result

        setattr(owner, name, wrapper)

    def _wrap_set_device(self) -> None:
        """Compiled code selects its card at every call, so only the first time for each card may cost anything."""
        original = self._torch.cuda.set_device

        @functools.wraps(original)
        def set_device(device: object) -> None:
            original(device)
            if device not in self._selected and not self._has_stopped:
                self._run(self._after_set_device, device)

        self._torch.cuda.set_device = set_device

    def _run(self, step: Callable[..., None], *arguments: object) -> None:
        """Run a step, out of the sight of `torch.compile`, which would trace it if the job's call is being compiled."""
        hide = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        (hide(self._run_locked) if hide else self._run_locked)(step, *arguments)

    def _run_locked(self, step: Callable[..., None], *arguments: object) -> None:
        """Run a step under the lock, once CUDA has started. After an error the guard stops, and the job goes on."""
        is_own_call = self._lock_holder == threading.get_ident()
        if self._has_stopped or is_own_call or not self._torch.cuda.is_initialized():
            return
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            reporting.log_error("the guard's thread is held up, so a step was left out")
            return
        try:
            self._lock_holder = threading.get_ident()
            if not self._has_stopped:
                step(self._guard or self._start(), *arguments)
        except Exception:
            self._give_up()
        finally:
            self._lock_holder = None
            self._lock.release()

    def _start(self) -> ProcessGuard:
        self._guard = ProcessGuard(self._torch, self._set_fraction)
        threading.Thread(target=self._keep_updating, args=[self._guard], name="pyg-launch-guard", daemon=True).start()
        if multiprocessing := sys.modules.get("multiprocessing.util"):  # Its forked workers skip atexit.
            multiprocessing.Finalize(None, self._finish, exitpriority=0)
        return self._guard

    def _keep_updating(self, guard: ProcessGuard) -> None:
        while not self._has_stopped:
            time.sleep(guard.update_interval)
            self._run_locked(self._update)

    def _update(self, guard: ProcessGuard) -> None:
        if self._capturing:  # A call to CUDA from any thread can spoil the capture of a graph.
            guard.report()
        else:
            guard.update()

    def _after_init(self, guard: ProcessGuard) -> None:
        """With one card, CUDA's start shows that the process will use it, unless it only asks what the card is."""
        if guard.card_count == 1:
            if any(frame.f_code.co_name == "get_device_properties" for frame, _ in traceback.walk_stack(None)):
                return
            guard.use_card(0)
            self._update(guard)
        self._torch.cuda._lazy_init = self._lazy_init  # torch calls it all the time.

    def _after_set_device(self, guard: ProcessGuard, device: object) -> None:
        self._selected.add(device)
        if guard.use_card(self._torch.cuda.current_device()):
            self._update(guard)

    def _after_own_fraction(self, guard: ProcessGuard, fraction: float, index: int) -> None:
        guard.note_own_fraction(index, fraction)
        self._update(guard)

    def _before_capture(self, guard: ProcessGuard, graph: object, *_: object) -> None:
        guard.uses_graphs = True
        self._capturing.add(id(graph))

    def _after_capture(self, guard: ProcessGuard, graph: object, *_: object) -> None:
        self._capturing.discard(id(graph))

    def _finish(self) -> None:
        """Report the last figures, and call torch no more: the interpreter is about to go down."""

        def report(guard: ProcessGuard) -> None:
            guard.find_cards()
            guard.measure()
            guard.report(has_ended=True)

        if self._guard:
            self._run_locked(report)
        self._has_stopped = True

    def _give_up(self) -> None:
        self._has_stopped, problem = True, traceback.format_exc()
        try:
            if self._guard:
                self._guard.lift_caps()
        except Exception:
            problem += traceback.format_exc()
        reporting.log_error(f"the guard has stopped: {problem}")
