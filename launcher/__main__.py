"""The entry point. It only gives a run a head start; `launcher.cli` is the command."""

import gc
import os
import sys


def main() -> None:
    gc.disable()  # Until the imports are done.
    try:
        code = _with_head_start() if _looks_like_a_run(sys.argv[1:]) else _command()
    except KeyboardInterrupt:
        code = 130
    os._exit(code)  # All is flushed, and an orderly end would add a twentieth to a short job.


def _looks_like_a_run(words: list[str]) -> bool:
    """A guess, made before Click is loaded. A wrong one costs only time."""
    begins_so = words[:1] == ["run"] or "".join(words[:1]).endswith((".yaml", ".yml"))
    return begins_so and not {"--dry-run", "--help", "--on"} & set(words)


def _with_head_start() -> int:
    from launcher.startup_slots import startup_slot

    with startup_slot(f"pyg-launch/{os.getuid()}", places=len(os.sched_getaffinity(0))):
        from launcher.supervisor import spawn

        if is_supervisor := spawn.fork_ahead():
            from launcher.supervisor import life
    if is_supervisor:
        life.main()
    code = _command()
    spawn.drop_unused()
    return code


def _command() -> int:
    from launcher.cli.main import main as run_command

    gc.freeze()
    gc.enable()
    return run_command()


if __name__ == "__main__":
    main()
