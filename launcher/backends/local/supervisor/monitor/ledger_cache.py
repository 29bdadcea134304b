"""Keeps a copy of the ledger up to date for some cards, since listing it for every sample would load the engine."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask, log_failure
from launcher.placement import Reservation

_FOLLOW_AFTER_S = 0.2
"""A job that ends at once costs the engine nothing."""
_RETRY_AFTER_S = 2.0


class LedgerCache:
    """Lists the ledger again whenever a reservation on one of `cards` begins or ends, and then calls `on_change`."""

    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self.reservations: Sequence[Reservation] = ()
        self.read_at = 0.0
        """When the listing began."""
        self.cards: set[str] = set()
        self._context = context
        self._on_change = on_change
        self._is_following = False
        self._listing = BackgroundTask(
            context.loop, "list the ledger", lambda: self._list, self._on_listed, self._retry
        )

    def watch(self, cards: Sequence[str]) -> None:
        """Add cards. The copy holds for them once it has been read again."""
        self.cards.update(cards)
        if self._is_following:
            self._listing.request_later(_FOLLOW_AFTER_S)
        else:
            self._is_following = True
            self._context.loop.call_later(_FOLLOW_AFTER_S, self._subscribe)

    def refresh(self) -> None:
        """List the ledger again soon."""
        if self.cards:
            self._listing.request()

    def _subscribe(self) -> None:
        self._context.loop.run_in_thread(self._follow, self._subscribe_later, self._subscribe_later)

    def _follow(self) -> None:
        """In a thread: follow the engine's events until it goes down."""
        refresh = partial(self._context.loop.post, self.refresh)
        with closing(self._context.allocator.runtime.ledger_events(self.cards)) as events:
            refresh()
            for _ in events:
                refresh()

    def _subscribe_later(self, error: Exception | None) -> None:
        if error:
            log_failure("follow the ledger", error)
        self.refresh()
        self._context.loop.call_later(_RETRY_AFTER_S, self._subscribe)

    def _list(self) -> tuple[float, Sequence[Reservation]]:
        return self._context.loop.clock.time(), self._context.allocator.runtime.reservations()

    def _on_listed(self, result: tuple[float, Sequence[Reservation]]) -> None:
        self.read_at, self.reservations = result
        self._on_change()

    def _retry(self, error: Exception) -> None:
        log_failure("list the ledger", error)
        self._listing.request_later(_RETRY_AFTER_S)
