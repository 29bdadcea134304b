"""Commands about the host."""

import time

import click

from launcher.cli import options, value_types
from launcher.cli.output import fail, print_json, printable, say, table, warn
from launcher.errors import Exit

_MARKS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command()
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@options.as_json
def status(watch: bool, as_json: bool) -> None:
    """Show the GPUs, who holds what, and why each queued job waits.

    \b
    Example:
      launch status --watch
    """
    import msgspec

    from launcher.api.status import StatusReader

    if watch and as_json:
        raise click.UsageError("--json prints one document; it cannot be combined with --watch")
    overview = StatusReader()
    if as_json:
        print_json(msgspec.to_builtins(overview.read()))
        return

    from rich.console import Console
    from rich.live import Live

    from launcher.cli.dashboard import dashboard

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    if watch and console.is_terminal:
        with Live(console=console, auto_refresh=False, screen=True) as live:
            while True:
                live.update(dashboard(overview.read()), refresh=True)
                time.sleep(1)
    console.print(dashboard(overview.read()))
    while watch:
        time.sleep(2)
        console.print("", dashboard(overview.read()))


@click.command()
@click.argument("image", type=value_types.image, default="23.11")
@click.option("--driver", metavar="VERSION", help="Ask about another host, with this driver. Needs --gpu.")
@click.option("--gpu", "gpus", metavar="NAME", multiple=True, help='A card of that host, like "Tesla T4". Repeatable.')
@options.as_json
def check(image: str, driver: str | None, gpus: tuple[str, ...], as_json: bool) -> int:
    """Say whether IMAGE (default 23.11) can use each GPU.

    IMAGE may also be a job file. Nothing is pulled.

    \b
    Examples:
      launch check 24.07
      launch check --driver 470.57.02 --gpu "Tesla T4"
    """
    from launcher.api.host import verdict_for

    if bool(driver) != bool(gpus):
        raise click.UsageError("to describe another host, give both --driver and --gpu")
    host, verdict = verdict_for(image, driver, gpus)
    refusal = None if verdict.usable else verdict.refusal()
    warnings = [*verdict.warnings, *(each.warning for each in verdict.gpus if each.warning)]
    if as_json:
        cards = [
            {
                "index": v.gpu.index,
                "uuid": v.gpu.uuid,
                "name": v.gpu.name,
                "ok": v.ok,
                "reason": v.reason,
                "hint": v.hint,
            }
            for v in verdict.gpus
        ]
        document = {
            "image": image,
            "driver": host.driver,
            "ok": not refusal,
            "gpus": cards,
            "warnings": warnings,
        }
        print_json(document | ({"error": refusal.to_json()} if refusal else {}))
    elif verdict.gpus:
        click.echo(f"{image} on driver {host.driver}")
        rows = [
            (
                v.gpu.number,
                v.gpu.name,
                "no" if not v.ok else "yes" if v.checked else "unknown",
                v.reason,
            )
            for v in verdict.gpus
        ]
        click.echo(table(["GPU", "name", "runs", "why"], rows))
    for warning in warnings:
        warn(warning)
    if not driver and any(each.ok and not each.checked for each in verdict.gpus):
        say(f"to find out, run a CUDA kernel in it: launch doctor {image} --probe")
    if refusal:
        fail(refusal.message, refusal.hint)
    return Exit.UNFIT if refusal else 0


@click.command()
@click.argument("image", type=value_types.image, default="23.11")
@click.option("--probe", is_flag=True, help="Also run a CUDA kernel in the image, pulling it if need be.")
@options.as_json
def doctor(image: str, probe: bool, as_json: bool) -> int:
    """Check engine, toolkit, driver, GPUs and disk, with remedies.

    \b
    Examples:
      launch doctor
      launch doctor 24.07 --probe
    """
    from launcher.api.doctor import examine

    checks = examine(image, probe)
    code = max(each.exit_code for each in checks)
    if as_json:
        print_json({"ok": not code, "checks": [vars(each) for each in checks]})
        return code
    for each in checks:
        text = each.detail if each.status == "ok" else f"{each.detail}\n{each.hint}".strip()
        mark = click.style(f"{each.status:8}", fg=_MARKS[each.status])
        click.echo(f"{mark} {each.name:13} " + printable(text).replace("\n", "\n" + " " * 23))
    return code
