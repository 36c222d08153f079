"""A scene on a web server with 30 ms of latency and 100 MB/s, which this starts on loopback."""

import asyncio
import multiprocessing
import re
import socket
import time

import treeletcl as tcl
from benchmarks.flythrough import landscape_file, over_the_land
from benchmarks.report import Table, publish
from treeletcl.opencl.device import default_context, is_cpu

LATENCY_SECONDS, BYTES_A_SECOND = 0.03, 100e6


async def serve(listener, path, sent):
    """Answer range requests. A new connection and each answer take a round trip, and all share one line."""
    size, line_free_at = path.stat().st_size, 0.0

    async def talk(reader, writer):
        nonlocal line_free_at
        await asyncio.sleep(LATENCY_SECONDS)
        with path.open("rb") as file:
            while not reader.at_eof() and (request := await reader.read(65536)):
                first, last = map(int, re.search(rb"bytes=(\d+)-(\d+)", request).groups())
                file.seek(first)
                body = file.read(last + 1 - first)
                line_free_at = (
                    max(line_free_at, time.monotonic() + LATENCY_SECONDS) + len(body) / BYTES_A_SECOND
                )
                sent.value += len(body)
                await asyncio.sleep(line_free_at - time.monotonic())
                head = f"Content-Range: bytes {first}-{first + len(body) - 1}/{size}"
                head += f"\r\nContent-Length: {len(body)}"
                writer.write(f"HTTP/1.1 206 Partial Content\r\n{head}\r\n\r\n".encode() + body)

    await (await asyncio.start_server(talk, sock=listener, backlog=1024)).serve_forever()


def run_server(*arguments):
    asyncio.run(serve(*arguments))


def view(url, camera, size, call, sent):
    """Return the seconds from `open` to the first frame and to the complete one, and the traffic."""
    before, started = sent.value, time.perf_counter()
    with tcl.open(url) as scene:
        draw = getattr(tcl.Renderer(scene, size), call)
        frame = draw(camera)
        assert frame.color.size
        first = time.perf_counter() - started
        while not frame.settled:
            frame = draw(camera)
            assert frame.color.size
        seconds, used = time.perf_counter() - started, scene.stats.bytes_uploaded
    return [first, seconds, used / 1e6, (sent.value - before) / used]


def main():
    device = default_context().devices[0]
    side, size = (3072, (640, 360)) if is_cpu(device) else (14336, (1920, 1080))
    with tcl.open(path := landscape_file(side)) as scene:
        camera = over_the_land(scene, 1200)[0]
        tcl.Renderer(scene, size, samples=1).step(camera)
    context, listener = (
        multiprocessing.get_context("spawn"),
        socket.create_server(("127.0.0.1", 0), backlog=1024),
    )
    sent = context.RawValue("q")
    server = context.Process(target=run_server, args=(listener, path, sent), daemon=True)
    server.start()
    tcl.open(url := f"http://127.0.0.1:{listener.getsockname()[1]}/land.tlt").close()
    table = Table(
        "A first view from a server",
        "Seconds from `open` for the fly-through's first view, with default settings and so 8 samples. "
        "The server is on loopback, with 30 ms for each new connection and each answer, and 100 MB/s.",
        ["call", "first frame", "complete", "MB used", "fetched / used"],
        [[f"`{call}`", *view(url, camera, size, call, sent)] for call in ("step", "render")],
        summary={
            "first frame": "First frame from a server with 30 ms latency and 100 MB/s: s",
            "complete": "The complete picture from that server: s",
        },
    )
    server.kill()
    publish("remote", [table], device)


if __name__ == "__main__":
    main()
