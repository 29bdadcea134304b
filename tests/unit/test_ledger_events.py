"""Which of the engine's events make a launcher list the reservations again."""

from unittest.mock import MagicMock

import pytest

from launcher.runtime.docker.client import NotFoundError
from launcher.runtime.docker.events import LedgerEvents


@pytest.mark.parametrize(
    ("actions", "is_removed_already", "changes"),
    [
        (["create", "die", "destroy"], False, 2),
        (["create", "die", "destroy"], True, 2),
        (["create", "destroy"], False, 2),
        (["pause", "unpause", "die"], False, 3),
    ],
    ids=["runs", "is removed at once", "never starts", "is suspended"],
)
def test_each_change_of_a_reservation_counts_once(actions, is_removed_already, changes):
    client, actor = MagicMock(), {"ID": "container", "Attributes": {"pyg-launch.gpus": "GPU-0"}}
    client.open.return_value.json_lines.return_value = [{"Action": action, "Actor": actor} for action in actions]
    client.inspect.side_effect = NotFoundError("no such container") if is_removed_already else None
    assert len(list(LedgerEvents(client, {"GPU-0"}))) == changes
    assert list(LedgerEvents(client, {"GPU-1"})) == []
