"""A web server on the loopback address that delays each request, and has one file under every name.

It runs as a script, prints its port, and ends with its standard input.
"""

import asyncio
import socket
import sys
import threading

from aiohttp import web

_THREADS = 4  # One would bound the rate.


async def _serve(listener: socket.socket, path: str, delay_s: float) -> None:
    async def reply(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(delay_s)
        return web.FileResponse(path)

    application = web.Application()
    application.router.add_get("/{name}", reply)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await asyncio.Event().wait()


def _main(path: str, delay_s: float) -> None:
    port = 0
    for _ in range(_THREADS):
        listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
        port = listener.getsockname()[1]
        threading.Thread(target=asyncio.run, args=(_serve(listener, path, delay_s),), daemon=True).start()
    print(port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _main(sys.argv[1], float(sys.argv[2]))
