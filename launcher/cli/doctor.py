"""Commands that say whether jobs can run here: `check` and `doctor`."""

import click
import msgspec

from launcher.api.doctor import examine, verdict_for
from launcher.cli.output import fail, print_json, printable, say, table, warn
from launcher.compat import GpuVerdict
from launcher.errors import Exit
from launcher.job.keys import image_reference
from launcher.job.load import load

_MARKS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


def _image(text: str) -> str:
    """Parse an image's name, or take it from a job file."""
    if text.endswith((".yaml", ".yml")):
        job = load(text)
        return (job.build and job.build.base) or job.image
    return image_reference(text)


@click.command()
@click.argument("image", type=_image, default="23.11")
@click.option("--driver", metavar="VERSION", help="Ask about another host, with this driver. Needs --gpu.")
@click.option("--gpu", "gpus", metavar="NAME", multiple=True, help='A card of that host, like "Tesla T4". Repeatable.')
def check(image: str, driver: str | None, gpus: tuple[str, ...], as_json: bool) -> int:
    """Say whether IMAGE (default 23.11) can use each GPU.

    IMAGE may also be a job file. Nothing is pulled.

    \b
    Examples:
      launch check 24.07
      launch check --driver 470.57.02 --gpu "Tesla T4"
    """
    if bool(driver) != bool(gpus):
        raise click.UsageError("to describe another host, give both --driver and --gpu")
    version, verdict = verdict_for(image, driver, gpus)
    refusal = None if verdict.usable else verdict.refusal()
    warnings = [*verdict.warnings, *(each.warning for each in verdict.gpus if each.warning)]
    if as_json:
        cards = [_card_json(each) for each in verdict.gpus]
        document = {"image": image, "driver": version, "ok": not refusal, "gpus": cards, "warnings": warnings}
        print_json(document | ({"error": refusal.to_json()} if refusal else {}))
    elif verdict.gpus:
        click.echo(f"{image} on driver {version}")
        click.echo(table(["GPU", "name", "runs", "why"], map(_card_row, verdict.gpus)))
    for warning in warnings:
        warn(warning)
    if not driver and any(each.ok and not each.checked for each in verdict.gpus):
        say(f"to find out, run a CUDA kernel in it: launch doctor {image} --probe")
    if refusal:
        fail(refusal.message, refusal.hint)
    return Exit.UNFIT if refusal else 0


def _card_json(card: GpuVerdict) -> dict[str, object]:
    gpu = {"index": card.gpu.index, "uuid": card.gpu.uuid, "name": card.gpu.name}
    return gpu | {"ok": card.ok, "reason": card.reason, "hint": card.hint}


def _card_row(card: GpuVerdict) -> tuple[str, ...]:
    return card.gpu.number, card.gpu.name, "no" if not card.ok else "yes" if card.checked else "unknown", card.reason


@click.command()
@click.argument("image", type=_image, default="23.11")
@click.option("--probe", is_flag=True, help="Also run a CUDA kernel in the image, pulling it if need be.")
def doctor(image: str, probe: bool, as_json: bool) -> int:
    """Check engine, toolkit, driver, GPUs and disk, with remedies.

    \b
    Examples:
      launch doctor
      launch doctor 24.07 --probe
    """
    checks = examine(image, probe)
    code = max(each.exit_code for each in checks)
    if as_json:
        print_json({"ok": not code, "checks": msgspec.to_builtins(checks)})
        return code
    for each in checks:
        text = each.detail if each.status == "ok" else f"{each.detail}\n{each.hint}".strip()
        mark = click.style(f"{each.status:8}", fg=_MARKS[each.status])
        click.echo(f"{mark} {each.name:13} " + printable(text).replace("\n", "\n" + " " * 23))
    return code
