"""Docker's events, which tell a waiting job when the ledger has changed."""

import time
from collections.abc import Collection, Iterator

from launcher.runtime import labels
from launcher.runtime.docker.client import Client, NotFoundError, translate_errors


class LedgerEvents:
    """A subscription to changes among the launcher's containers."""

    def __init__(self, client: Client, cards: Collection[str] | None) -> None:
        self._client = client
        self._cards = cards
        kinds = ["die", "destroy"] if cards is None else ["create", "die", "destroy", "pause", "unpause"]
        filters = {"type": ["container"], "label": [labels.MARK], "event": kinds}
        # Docker answers first and subscribes afterwards. With `since` it also sends what came in between.
        with translate_errors("watch the containers"):
            self._response = client.open("GET", "/events", {"filters": filters, "since": f"{time.time():.9f}"})
        self._response.socket.settimeout(None)

    def __iter__(self) -> Iterator[None]:
        """Yield whenever the ledger has changed, until the subscription is closed."""
        exited: set[str] = set()
        with translate_errors("watch the containers", is_prompt=False), self._response:
            for event in self._response.json_lines():
                container, uuids = event["Actor"]["ID"], labels.read_gpus(event["Actor"]["Attributes"])
                if self._cards is not None and not any(uuid in self._cards for uuid in uuids):
                    continue
                if event["Action"] == "destroy" and container in exited:  # Its reservation has ended already.
                    exited.remove(container)
                    continue
                if event["Action"] in ("die", "pause", "unpause"):
                    # The event comes before the list shows it; inspect waits for the container's lock.
                    try:
                        self._client.inspect(container)
                    except NotFoundError:  # It has been removed already, so the list is up to date too.
                        continue
                if event["Action"] == "die":
                    exited.add(container)
                yield

    def close(self) -> None:
        """End the subscription. Another thread may do so."""
        self._response.interrupt()
