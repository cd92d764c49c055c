"""The `gpufs` command."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gpufs._version import __version__
from gpufs.cli import bench, build, doctor, protect, stat, volume
from rpc_server.wire.client import child_environment, server_command
from rpc_server.wire.text import printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run a command. A usage error may quote an argument as it is, and a shell's `*` makes those of any name."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer exports no class for usage errors.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = printable(message)
            raise


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (bench.bench, build.build, doctor.doctor, protect.protect, protect.verify, stat.stat):
    app.command()(command)
app.add_typer(volume.app, name="volume")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def serve(context: typer.Context) -> None:
    """Serve a folder to many mounts, which attach by gpufs.mount(server=ADDRESS)."""
    command = server_command("rpc_server")
    os.execve(command[0], [*command, *context.args], child_environment())


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gpufs {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")


@app.callback()
def _main(version: Annotated[bool, _VERSION] = False) -> None:
    """A file system that GPU kernels call."""
