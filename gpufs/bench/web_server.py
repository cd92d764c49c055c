"""A web server on the loopback address that delays each request, and has one file under every name.

It runs as a script, prints its port, and ends with its standard input.
"""

import asyncio
import socket
import sys

from aiohttp import web


async def _serve(path: str, delay_s: float) -> None:
    async def reply(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(delay_s)
        return web.FileResponse(path)

    application = web.Application()
    application.router.add_get("/{name}", reply)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], float(sys.argv[2])))
