"""Docker's events, which are the only record of whether a container was stopped or ended by itself."""

import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from launcher.errors import suppress_and_log
from launcher.runtime import labels
from launcher.runtime.docker.client import CLIENT_ERRORS, Client, NotFoundError, translate_errors

EVENTS_KEPT = 256
"""The engine keeps so many events, of all containers, and none over a restart: moby's daemon/events/events.go."""

_STOP_SIGNALS = {str(each.value) for each in (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)}

Event = dict[str, Any]


class ContainerEvents(Struct, frozen=True):
    """What a series of events shows of one container."""

    started: bool = False
    signalled: bool = False
    died: bool = False

    @classmethod
    def among(cls, events: Sequence[Event], container_id: str) -> "ContainerEvents":
        """Summarise the events of that container."""
        ours = [event for event in events if event["Actor"]["ID"] == container_id]
        actions = {event["Action"] for event in ours}
        # A signal such as SIGUSR1 may only ask for a checkpoint.
        kills = {event["Actor"]["Attributes"].get("signal", "9") for event in ours if event["Action"] == "kill"}
        return cls("start" in actions, "stop" in actions or bool(kills & _STOP_SIGNALS), "die" in actions)


def recent_events(client: Client) -> list[Event]:
    """Return every event that the engine still remembers."""
    with client.open("GET", "/events", {"since": 1, "until": f"{time.time():.9f}"}) as response:
        return list(response.json_lines())


class ContainerSubscription:
    """One container's events. They wait in the connection, with no thread, until the container has exited."""

    def __init__(self, client: Client, container_id: str) -> None:
        filters = {"container": [container_id], "event": ["kill", "die"]}
        self._container_id = container_id
        self._response = client.open("GET", "/events", {"since": 1, "filters": filters})
        self._seen: ContainerEvents | None = None

    def read(self) -> ContainerEvents:
        """Read the events up to the container's exit, or up to where the connection broke."""
        if self._seen is None:
            events = []
            with suppress_and_log("read the container's events", *CLIENT_ERRORS), self._response:
                for event in self._response.json_lines():
                    events.append(event)
                    if event["Action"] == "die":
                        break
            self._seen = ContainerEvents.among(events, self._container_id)
        return self._seen

    def close(self) -> None:
        """End the subscription."""
        self._response.close()


class DockerExitEvents:
    """Implements `ExitEvents`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        filters = {"type": ["container"], "label": [labels.MARK], "event": ["die", "destroy"]}
        with translate_errors("watch the containers"):
            self._response = client.open("GET", "/events", {"filters": filters})
        self._response.socket.settimeout(None)

    def __iter__(self) -> Iterator[None]:
        with translate_errors("watch the containers", is_prompt=False), self._response:
            for event in self._response.json_lines():
                if event["Action"] == "die":
                    # The event comes before the list shows it; inspect waits for the container's lock.
                    try:
                        self._client.inspect(event["Actor"]["ID"])
                    except NotFoundError:  # It has been removed already, so the list is up to date too.
                        continue
                yield

    def close(self) -> None:
        """End the subscription."""
        self._response.interrupt()
