"""Shows an error to the user, to CI, and to a script that reads JSON."""

from launcher.cli.output import fail, print_json, under_actions
from launcher.errors import LaunchError


def show_error(error: LaunchError, as_json: bool, document: bool = True) -> None:
    """Print an error. Without `document`, the caller prints the JSON."""
    fail(error.message, error.hint)
    if under_actions():
        from launcher.cli import github_actions

        github_actions.annotate("error", f"{error.message}\n{error.hint}", getattr(error, "where", ""), as_json)
    if as_json and document:
        print_json({"error": error.to_json()})
