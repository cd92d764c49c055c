"""`gpufs volume`: making and looking after volumes. Each command imports the compiled code that it needs."""

import contextlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufs.progress import progress_bar
from gpufs.units import format_size, parse_size
from rpc_server.wire.protocol import BLOCK_BYTES
from rpc_server.wire.text import printable

if TYPE_CHECKING:
    from rpc_server.stores.volume.upkeep import Findings

app = typer.Typer(no_args_is_help=True, help="One large file striped over several disks, as RAID5 or RAID6.")

_EXIT_CODES = {"healthy": 0, "degraded": 3, "failed": 4}  # 1 is for an error, and 2 for wrong usage.
_RANGES_SHOWN = 20

_Folder = Annotated[Path, typer.Argument(metavar="VOLUME", help="The volume's folder, which kernels open as a file.")]
_Members = Annotated[list[Path], typer.Argument(help="A new file on each disk, or a folder to make one in.")]
_Level = Annotated[int, typer.Option(help="5 outlasts the loss of one member, and 6 of two.")]
_Chunk = Annotated[str, typer.Option(help="The bytes that go to one member before the next.")]
_Journal = Annotated[str, typer.Option(help="The size of the journal in each member.")]


def _say(text: str, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


@contextlib.contextmanager
def _command(name: str, folder: Path, verb: str = "") -> Iterator[Callable[[int, int], None]]:
    """Turn a command's errors into messages, and yield a function that shows its progress, as bytes of a total."""
    try:
        with progress_bar(verb) as update:
            yield lambda done, total: update(completed=done, total=total)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from None
    except OSError as error:
        _say(f"gpufs volume {name}: {os.fsdecode(error.filename or folder)}: {error.strerror}", err=True)
        raise typer.Exit(1) from None


def _warn_of_shared_disks(status: dict[str, Any]) -> None:
    by_disk = defaultdict(list)
    for member in status["members"]:
        with contextlib.suppress(OSError):
            device = os.stat(member["path"]).st_dev
            node = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
            by_disk[node.parent if (node / "partition").exists() else node].append(member["link"])
    for links in by_disk.values():
        if len(links) > 1:
            _say(f"warning: {', '.join(links)} are on one disk, and would be lost together", err=True)


def _show(folder: Path, status: dict[str, Any]) -> None:
    facts = [status["state"]]
    if status["level"]:
        size = f"{format_size(status['size'])} ({status['size']:,} bytes)"
        facts += [f"RAID{status['level']}", size, f"chunks of {format_size(status['chunk_bytes'])}"]
    if status["being_written"]:
        facts.append("being written")
    _say(f"{folder}: {', '.join(facts)}")
    for member in status["members"]:
        why = f" ({member['error']})" if member["state"] == "unreadable" else ""
        _say(f"  {member['link']:<9}  {member['state']:<12}  {member['path']}{why}")
    if status["problem"]:
        _say(f"It cannot be read: {status['problem']}.")
    elif {member["state"] for member in status["members"]} in ({"unsettled"}, {"ok", "unsettled"}):
        _say("A change of state was cut short. Run `gpufs volume rebuild`, which finishes it at once.")
    elif status["state"] == "degraded":
        _say("Bring the members back, or run `gpufs volume rebuild`.")


def _status(name: str, folder: Path) -> dict[str, Any]:
    from rpc_server.stores.volume.upkeep import volume_status

    with _command(name, folder):
        return volume_status(folder)


def _show_blocks(what: str, numbers: list[int], unlisted: int, size: int) -> None:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])]
    for run in runs[:_RANGES_SHOWN]:
        _say(f"{what}: bytes {run[0] * BLOCK_BYTES} to {min(size, (run[-1] + 1) * BLOCK_BYTES) - 1}")
    if len(runs) > _RANGES_SHOWN or unlisted:
        _say(f"{what}: more after those; {len(numbers) + unlisted:,} blocks in all")


def _conclude(folder: Path, status: dict[str, Any], findings: "Findings") -> None:
    _show(folder, status)
    _show_blocks("Lost", findings.lost, findings.more_lost, status["size"])
    _show_blocks("At odds with their parity", findings.doubtful, findings.more_doubtful, status["size"])
    if findings.lost or findings.doubtful:
        raise typer.Exit(_EXIT_CODES["failed"])
    raise typer.Exit(max(_EXIT_CODES[status["state"]], _EXIT_CODES["degraded"] * bool(findings.unrepaired)))


def _make(name: str, folder: Path, make: Callable[..., object], level: int, chunk: str, journal: str) -> None:
    with _command(name, folder, "Writing") as progress:
        sizes = {"chunk_bytes": parse_size("--chunk", chunk), "journal_bytes": parse_size("--journal", journal)}
        try:
            make(level=level, progress=progress, **sizes)
        except FileExistsError as error:
            advice = "name a new folder for the volume, and then its new members"
            raise OSError(error.errno, f"{error.strerror}; {advice}", error.filename) from None
    status = _status(name, folder)
    _show(folder, status)
    _warn_of_shared_disks(status)


@app.command()
def create(
    folder: _Folder,
    members: _Members,
    size: Annotated[str, typer.Option(help="It starts as so many zeros. Writes past its end grow it.")] = "0",
    level: _Level = 5,
    chunk: _Chunk = "32KiB",
    journal: _Journal = "64MiB",
) -> None:
    """Make a volume."""
    from rpc_server.stores.volume.create import create_volume

    make = partial(create_volume, folder, members)
    _make("create", folder, lambda **options: make(parse_size("--size", size), **options), level, chunk, journal)


@app.command("import")
def import_(
    source: Annotated[Path, typer.Argument(help="The file to copy.")],
    folder: _Folder,
    members: _Members,
    level: _Level = 5,
    chunk: _Chunk = "32KiB",
    journal: _Journal = "64MiB",
) -> None:
    """Make a volume with the bytes of a file."""
    from rpc_server.stores.volume.create import import_volume

    _make("import", folder, partial(import_volume, source, folder, members), level, chunk, journal)


@app.command()
def status(folder: _Folder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the state of a volume and its members. Exits with 0 if healthy, 3 if degraded and 4 if failed."""
    report = _status("status", folder)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _show(folder, report)
    raise typer.Exit(_EXIT_CODES[report["state"]])


@app.command()
def scrub(folder: _Folder) -> None:
    """Check every block and repair what can be. Exits as status does, and with 4 if blocks are lost or in doubt."""
    from rpc_server.stores.volume.upkeep import scrub_volume

    with _command("scrub", folder, "Scrubbing") as progress:
        findings = scrub_volume(folder, progress)
    _say(f"Blocks repaired: {findings.repaired:,}")
    if findings.unrepaired:
        _say(f"Bad blocks that could not be written: {findings.unrepaired:,}")
    _conclude(folder, _status("scrub", folder), findings)


@app.command()
def rebuild(
    folder: _Folder,
    member: Annotated[int | None, typer.Option(help="The N of member-N. By default, all that need it.")] = None,
    to: Annotated[Path | None, typer.Option(help="A new file, or a folder. By default, where its link leads.")] = None,
) -> None:
    """Rebuild lost members from the others. If interrupted, run it again. Exits as scrub does."""
    from rpc_server.stores.volume.upkeep import rebuild_volume

    with _command("rebuild", folder, "Rebuilding") as progress:
        findings = rebuild_volume(folder, member, to, progress)
    _say(f"Members rebuilt: {', '.join(map(str, findings.rebuilt_members)) or 'none needed it'}")
    report = _status("rebuild", folder)
    _warn_of_shared_disks(report)
    _conclude(folder, report, findings)
