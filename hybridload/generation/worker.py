"""The thread that runs a model's scheduler.

Python raises KeyboardInterrupt, and runs signal handlers, only on the main thread. So nothing can interrupt this one,
and callers share no lock with it: they use only `SimpleQueue`, which a handler may re-enter.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from hybridload import system
from hybridload.errors import DeviceLostError, OptionError, UnavailableError
from hybridload.generation.request import Request
from hybridload.generation.scheduler import Scheduler
from hybridload.progress import Progress

_LOOK_SECONDS = 0.1  # between two looks at a request's progress
_POLL_SECONDS = 0.005  # between two looks at whether a pass, or the thread, has ended


class WakeEvent:
    """Wakes a caller that waits for a request.

    Unlike `threading.Event`, it has no lock that Ctrl-C could leave taken, or that a signal handler could wait for.
    """

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        """Ends one `wait`, from any thread."""
        self._signals.put(None)

    def wait(self) -> None:
        """Waits until the event is set, or for a moment at most."""
        with contextlib.suppress(Empty):
            self._signals.get(timeout=_LOOK_SECONDS)


class AsyncWakeEvent:
    """Like `WakeEvent`, for a task of asyncio's running loop."""

    def __init__(self) -> None:
        import asyncio  # slow to import

        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def set(self) -> None:
        """Ends one `wait`, from any thread."""
        if not self._event.is_set():
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float = _LOOK_SECONDS) -> None:
        """Waits until the event is set, or for so many seconds at most."""
        timer = self._loop.call_later(seconds, self._event.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
            self._event.clear()


def prompt_progress(request: Request) -> Progress:
    """A progress bar for a request's prefill."""
    return Progress("Reading the prompt", len(request.tokens), "tokens")


def _closed() -> OptionError:
    return OptionError("This model has been closed. Load it again.")


class Worker:
    """Steps a scheduler on a thread of its own until it is closed, and carries it through `fork` and exit."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler: Scheduler | None = scheduler  # None once it has stopped
        self._close_reason: BaseException | None = None  # for the requests that its end cuts short
        self._is_stepping = False
        self._is_interrupted = False  # by Ctrl-C, while it was closing
        self._forks = 0  # that wait for a step to end, and hold the next one back
        self._start()
        _WORKERS.add(self)

    def _start(self) -> None:
        self._inbox: SimpleQueue[Sequence[Request]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hybridload-scheduler", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        """Raises an error once the worker is closed. At exit, it ends a calling daemon thread silently."""
        if isinstance(self._close_reason, SystemExit) and threading.current_thread().daemon:
            raise SystemExit
        if isinstance(lost := self._close_reason, DeviceLostError):
            raise DeviceLostError(str(lost), **vars(lost))
        if self._close_reason:
            raise _closed()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests for the scheduler's next step."""
        self._inbox.put(requests)
        self.check_open()  # afterwards, since the thread empties its inbox only once as it stops

    def wake(self) -> None:
        """Makes an idle scheduler take a step, after a request has been cancelled or is no longer paused."""
        self._inbox.put(())

    def close(self, close_reason: BaseException | None = None) -> None:
        """Stops the thread. It returns when the pass in progress has ended, and the memory is freed."""
        self._close_reason = self._close_reason or close_reason or _closed()
        self.wake()
        try:
            while (self.scheduler or self._thread.is_alive()) and self._thread is not threading.current_thread():
                self._thread.join(_POLL_SECONDS)  # without a limit, a signal handler could wait for the call below it
        except KeyboardInterrupt:
            self._is_interrupted = True
            raise

    def _arrivals(self, *, wait: bool) -> list[Request]:
        messages = [self._inbox.get()] if wait else []
        with contextlib.suppress(Empty):
            while True:
                messages.append(self._inbox.get_nowait())
        return [request for requests in messages for request in requests]

    def _serve(self) -> None:
        try:
            self._run_until_closed()
        finally:
            self._close_reason = self._close_reason or _closed()
            self.scheduler = None

    def _run_until_closed(self) -> None:
        scheduler, is_idle = self.scheduler, True
        assert scheduler
        while not self._close_reason:
            arrivals = self._arrivals(wait=is_idle)
            self._is_stepping = True
            scheduler.waiting += arrivals
            try:
                is_idle = bool(self._forks or self._close_reason) or not scheduler.step()
            except DeviceLostError as error:
                self._close_reason = error
            except BaseException as error:  # such as a GPU that fails outside a pass
                scheduler.end_all(error)
            self._is_stepping = False
        scheduler.waiting += self._arrivals(wait=False)
        scheduler.close(self._close_reason, lambda: self._is_interrupted)

    def hold_for_fork(self) -> None:
        """Waits for the step in progress to end, and holds the next one back."""
        self._forks += 1
        while self._is_stepping and self.scheduler:
            time.sleep(_POLL_SECONDS)

    def go_on_in_parent(self) -> None:
        """Lets steps go on after a fork."""
        self._forks = max(0, self._forks - 1)
        self.wake()

    def go_on_in_child(self) -> None:
        """Starts a new thread after a fork, which leaves the child none. The requests stay with the parent."""
        error = UnavailableError("This reply was begun before a fork, and belongs to the parent. Ask for it again.")
        self._forks = 0
        if self._is_stepping or self._close_reason or not self.scheduler:
            self._close_reason, self.scheduler = error, None
            return
        self.scheduler.waiting += self._arrivals(wait=False)
        self.scheduler.disk = None  # its threads stay with the parent
        self.scheduler.cache.watch_evictions(lambda _: None)
        self.scheduler.end_all(error)
        self._start()


_WORKERS: "weakref.WeakSet[Worker]" = weakref.WeakSet()


def _for_each_worker(act: Callable[[Worker], None]) -> None:
    for worker in list(_WORKERS):
        act(worker)


def _close_all() -> None:
    _for_each_worker(lambda worker: worker.close(SystemExit()))


def close_first_at_exit() -> None:
    """Has every worker closed before the exit handlers so far, as no pass may run while what it uses is taken apart."""
    atexit.unregister(_close_all)
    atexit.register(_close_all)


close_first_at_exit()
system.at_fork(
    before=lambda: _for_each_worker(Worker.hold_for_fork),
    after_in_parent=lambda: _for_each_worker(Worker.go_on_in_parent),
    after_in_child=lambda: _for_each_worker(Worker.go_on_in_child),
)
