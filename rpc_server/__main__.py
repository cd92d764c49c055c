"""The command line of a shared server. `gpufs serve` becomes this process, so that none of CUDA is loaded in it."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from rpc_server.wire import addresses
from rpc_server.wire.linux import prepare_process
from rpc_server.wire.text import printable

_MOST_CLIENTS = 512  # A report on them all fits one message.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may repeat an argument, such as a name that a shell's `*` gave.


def _up_to(most: float, kind: Callable[[str], float], least: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}, not {text}")
        return kind(text)

    return number


def _parse() -> argparse.Namespace:
    parser = _Parser(
        "gpufs serve",
        description="Serve a folder to this user's mounts, which attach by gpufs.mount(server=ADDRESS). "
        "It prints the address once it is ready. SIGTERM or Ctrl-C drains it; a second one ends it at once.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("root", metavar="ROOT", help="the folder; no path or symbolic link leads out of it")
    add("--address", default=addresses.default(), help="a Unix socket's path, or @NAME for one with no file")
    add("--readonly", action="store_true", help="make every mount read-only")
    add(
        "--sole-writer",
        action="store_true",
        help="promise that only this server's mounts write under ROOT, so that an open drops only what has changed",
    )
    add("--max-clients", type=_up_to(_MOST_CLIENTS, int, 1), default=64, metavar="N", help="mounts at once")
    add("--max-open", type=_up_to(1 << 20, int, 1), default=16384, metavar="N", help="open files of each mount")
    add("--drain", type=_up_to(86400, float, 0), default=10, metavar="SECONDS", help="how long busy mounts may go on")
    options = parser.parse_args()
    try:
        options.address = addresses.parse(options.address)
    except ValueError as error:
        parser.error(f"argument --address: {error}")
    return options


def main() -> None:
    options = _parse()
    logging.basicConfig(format="%(asctime)s gpufs serve: %(message)s")
    logging.getLogger("rpc_server").setLevel(logging.INFO)
    prepare_process()
    try:
        root_fd = os.open(options.root, os.O_PATH | os.O_DIRECTORY)
        addresses.check_free(options.address)  # Before the compile, which may be long.
        from rpc_server.control.shared import Limits, run

        limits = Limits(options.max_clients, options.max_open)
        run(root_fd, options.address, options.readonly, limits, options.drain, options.sole_writer)
    except OSError as error:
        sys.exit(printable(f"gpufs serve: {f'{error.filename}: ' if error.filename else ''}{error.strerror}"))
    except KeyboardInterrupt:
        sys.exit(130)
    os._exit(0)  # A thread may be stuck in a read.


if __name__ == "__main__":
    main()
