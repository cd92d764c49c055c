"""A process that puts all of the server's compiled code in the compile cache, for `gpufs build`."""

import importlib
import sys
import warnings

from rpc_server.wire.linux import prepare_process

# The modules with compiled code that a server imports only when it meets such a file.
OCCASIONAL = (
    "rpc_server.stores.composite.chunks",
    "rpc_server.stores.composite.in_place",
    "rpc_server.stores.remote.blocks",
    "rpc_server.stores.volume.encoder",
    "rpc_server.stores.volume.extents",
    "rpc_server.stores.volume.homes",
    "rpc_server.stores.volume.parity",
    "rpc_server.stores.volume.reader",
    "rpc_server.wire.checksums",
)


def main() -> None:
    prepare_process()
    from rpc_server.data.precompile import compile_all  # These load Numba, so they follow `prepare_process`.
    from rpc_server.wire import caches, native

    warnings.simplefilter("error", caches.NotKeptWarning)
    try:
        compile_all()
        for name in OCCASIONAL:
            importlib.import_module(name)
        for function in native.FOR_PYTHON:
            native.compile_now(function)
    except (OSError, caches.NotKeptWarning) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
