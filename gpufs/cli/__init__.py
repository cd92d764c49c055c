"""The `gpufs` command."""

import typer

from gpufs.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def _main() -> None:
    """A file system that GPU kernels call."""
