"""Docker's events, which are the only record of whether a container was stopped or ended by itself."""

import json
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from docker.errors import NotFound

from launcher.errors import suppress_and_log
from launcher.runtime import labels
from launcher.runtime.docker.client import QUERY_TIMEOUT_S, SDK_ERRORS, Client, json_lines, translate_errors

EVENTS_KEPT = 256
"""The engine keeps so many events, of all containers, and none over a restart: moby's daemon/events/events.go."""

_STOP_SIGNALS = {str(each.value) for each in (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)}

Event = dict[str, Any]


class ContainerEvents(NamedTuple):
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
    with client.stream("/events", {"since": "1", "until": f"{time.time():.9f}"}, QUERY_TIMEOUT_S) as response:
        response.raise_for_status()
        return list(json_lines(response))


class ContainerSubscription:
    """One container's events. They wait in the connection, with no thread, until the container has exited."""

    def __init__(self, client: Client, container_id: str) -> None:
        filters = json.dumps({"container": [container_id], "event": ["kill", "die"]})
        self._container_id = container_id
        self._response = client.stream("/events", {"since": "1", "filters": filters}, QUERY_TIMEOUT_S)
        self._seen: ContainerEvents | None = None

    def read(self) -> ContainerEvents:
        """Read the events up to the container's exit, or up to where the connection broke."""
        if self._seen is None:
            events = []
            with suppress_and_log("read the container's events", *SDK_ERRORS, ValueError), self._response:
                self._response.raise_for_status()
                for event in json_lines(self._response):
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
        self._api = client.api
        wanted = {"type": "container", "label": labels.MARK, "event": ["die", "destroy"]}
        with translate_errors("watch the containers"):
            self._events = self._api.events(filters=wanted, decode=True)

    def __iter__(self) -> Iterator[None]:
        with translate_errors("watch the containers", is_prompt=False):
            for event in self._events:
                if event["Action"] == "die":
                    # The event comes before the list shows it; inspect waits for the container's lock.
                    with suppress_and_log("inspect a container that has exited", NotFound):
                        self._api.inspect_container(event["Actor"]["ID"])
                yield

    def close(self) -> None:
        """End the subscription."""
        with suppress_and_log("close the engine's event stream", OSError):
            self._events.close()
