"""The names under which records, reservations, tickets and processes stand."""

import os
import pwd
from functools import cache


def caller() -> str:
    return user_name(os.getuid())


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
