"""The names under which records, reservations, tickets and processes stand."""

import os
import pwd
from functools import cache


def caller() -> str:
    """Return the name of the user who runs this process."""
    return user_name(os.getuid())


@cache
def user_name(uid: int) -> str:
    """Return a user's name, or the number where the system has no name for it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # As in many containers.
        return str(uid)
