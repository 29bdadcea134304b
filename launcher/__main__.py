"""The entry point. It only chooses UTF-8 and starts a run's supervisor early; `launcher.cli` is the command."""

import gc
import os
import sys

_FIRST_WORDS_OF_A_RUN = ("run", "--", "--gpus", "--gpu-memory", "--image", "--name", "--commands")


def main() -> None:
    """Run `launch`, and exit."""
    if sys.getfilesystemencoding() != "utf-8":
        # Job files and containers use UTF-8, whatever the locale. Our other processes inherit the variable.
        os.execve(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    gc.disable()  # Until the imports are done.
    try:
        code = _run_with_early_supervisor() if _looks_like_a_run(sys.argv[1:]) else _run_command()
    except KeyboardInterrupt:
        code = 130
    os._exit(code)  # All is flushed, and an orderly end would add a twentieth to a short job.


def _looks_like_a_run(words: list[str]) -> bool:
    """Guess, before Click is loaded, whether the command starts a job here. A wrong guess costs only time."""
    begins_so = "".join(words[:1]) in _FIRST_WORDS_OF_A_RUN or "".join(words[:1]).endswith((".yaml", ".yml", ".sh"))
    has_streams = None not in (sys.stdin, sys.stdout, sys.stderr)  # Otherwise a socket would take a stream's number.
    is_here = sys.platform == "linux" and "LAUNCH_HOST" not in os.environ
    options = {word.partition("=")[0] for word in words}
    return begins_so and has_streams and is_here and not {"--dry-run", "--help", "--on", "--host"} & options


def _run_with_early_supervisor() -> int:
    """Most of a launch is importing, so the supervisor loads while the command does."""
    from launcher.backends.local import spawn
    from launcher.startup_slots import startup_slot

    with startup_slot(f"pyg-launch/{os.getuid()}", slots=len(os.sched_getaffinity(0))) as slot:
        spawn.start_early(slot)
    code = _run_command()
    spawn.discard_unused()
    return code


def _run_command() -> int:
    from launcher.cli.main import main as run

    gc.freeze()
    gc.enable()
    return run()


if __name__ == "__main__":
    main()
