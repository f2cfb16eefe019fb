"""Starting `nlt serve`, and sending it requests over bare sockets. An HTTP library would take more CPU than it does."""

import asyncio
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

NLT = str(Path(sys.executable).with_name("nlt"))


@contextmanager
def serving(*arguments, nlt=NLT):
    with subprocess.Popen([nlt, "serve", *arguments, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(text for text in process.stderr if text.startswith("Serving"))
            yield int(re.findall(r":(\d+)", said)[-1]), process.pid
        finally:
            process.terminate()


async def read_http(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return head.split()[1], await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))


def post(writer, path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    writer.write(
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(data), data)
    )


async def load(port, clients, bodies, path="/select"):
    """Requests a second, the number that failed, and each one's seconds."""
    waiting, statuses, seconds = iter(bodies), [], []

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in waiting:
            began = time.perf_counter()
            post(writer, path, body)
            statuses.append((await read_http(reader))[0])
            seconds.append(time.perf_counter() - began)
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return len(seconds) / (time.perf_counter() - started), len(statuses) - statuses.count(b"200"), seconds


async def stand_in(text, pause=0.0):
    """The address of a model server that always says this. A streamed reply has ten chunks, each with its time."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    body = json.dumps({"id": "1", "model": "stand-in", "choices": [choice]}).encode()

    async def answer(reader, writer):
        try:
            while b'"stream"' not in (await read_http(reader))[1]:
                await asyncio.sleep(pause)
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                    % (len(body), body)
                )
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
            for _ in range(10):
                await asyncio.sleep(0.1)
                writer.write(b"data: %f\n\n" % time.time())
        except (asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, limit=2**20)
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def memory(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) // 1000
