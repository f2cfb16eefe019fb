"""An OpenAI-compatible chat server on loopback, driven by a function of each request's body."""

import json
import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dspy

from support.scripted import grid_text, grid_tokens, in_logs

HANG, DROP = object(), object()


@dataclass
class Say:
    """A 200 reply. Plain text is short for `Say(text)`."""

    text: str | None = None
    tokens: list | None = None  # As in `scripted.response`; sent only if the request asks for logprobs.
    calls: list = field(default_factory=list)  # (name, arguments), the arguments as a dict or as raw text.
    finish_reason: str | None = None
    prompt_tokens: int | None = None  # By default, a quarter of the characters of the messages and tools.
    drop_after: int | None = None  # In a stream: close the connection after this many pieces.


@dataclass
class Fault:
    """An error status. A text body becomes an OpenAI-style error's message."""

    status: int
    body: str | dict = "something went wrong"
    headers: dict = field(default_factory=dict)


def say_grid(chances):
    """A grid with YES and NO logprobs, from {tool: probability}."""
    return Say(grid_text(chances), grid_tokens(chances))


class ChatServer(ThreadingHTTPServer):
    """`reply` is a function of the JSON body, or a list whose last item repeats.

    A reply is text, `Say`, `Fault`, `HANG` or `DROP`. `url` is the API base; `requests` holds the bodies.
    """

    request_queue_size = 256

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.request_headers, self.paths = [], [], []
        self.closing = threading.Event()
        self._reply, self._lock = reply, threading.Lock()

    def __enter__(self):
        self.connections = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for connection in self.connections:  # A client's pool would keep each open, with its thread.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def lm(self, model="openai/served", **options):
        defaults = {"api_base": self.url, "api_key": "none", "model_type": "chat", "cache": False}
        return dspy.LM(model, **defaults | options)

    def reply_to(self, body, headers):
        with self._lock:
            turn = len(self.requests)
            self.requests.append(body)
            self.request_headers.append(headers)
        reply = self._reply(body) if callable(self._reply) else self._reply[min(turn, len(self._reply) - 1)]
        return Say(reply) if isinstance(reply, str) else reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with suppress(ConnectionError):  # Clients may give up.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        if self.path not in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
            return self._send(404, {"error": {"message": f"no such path: {self.path}"}})
        reply = self.server.reply_to(body, dict(self.headers))
        if reply is HANG:
            self.server.closing.wait()
        if reply is HANG or reply is DROP:
            return self._drop()
        if isinstance(reply, Fault):
            error = {"error": {"message": reply.body}} if isinstance(reply.body, str) else reply.body
            return self._send(reply.status, error, reply.headers)
        return self._stream(reply, body) if body.get("stream") else self._send(200, _completion(reply, body))

    def log_message(self, *_):
        pass

    def _drop(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self._begin(status, {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _stream(self, say, body):
        whole = _completion(say, body) | {"object": "chat.completion.chunk"}
        choice = whole["choices"][0]
        deltas = [{"content": piece} for piece in re.findall(r"\s*\S+", say.text or "")]
        deltas += [{"tool_calls": [call]} for call in choice["message"].get("tool_calls", ())]
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for delta in deltas[: say.drop_after]:
            self._event(json.dumps(whole | {"choices": [{"index": 0, "delta": delta}], "usage": None}))
        if say.drop_after is not None:
            self._drop()
            return
        last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"], "logprobs": choice["logprobs"]}
        self._event(json.dumps(whole | {"choices": [last]}))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def _completion(say, body):
    message = {"role": "assistant", "content": say.text}
    if say.calls:
        message["tool_calls"] = [_call(index, *call) for index, call in enumerate(say.calls)]
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": say.finish_reason or ("tool_calls" if say.calls else "stop"),
        "logprobs": _logprobs(say.tokens) if say.tokens and body.get("logprobs") else None,
    }
    read = say.prompt_tokens or len(json.dumps([body["messages"], body.get("tools")])) // 4
    written = len(say.text or "") // 4
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"id": "reply", "object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}


def _call(index, name, arguments):
    function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return {"index": index, "id": f"call{index}", "type": "function", "function": function}


def _logprobs(tokens):
    def entry(piece, logprob):
        return {"token": piece, "logprob": logprob, "bytes": list(piece.encode())}

    return {
        "content": [
            entry(piece, top[piece]) | {"top_logprobs": [entry(*item) for item in top.items()]}
            for piece, top in in_logs(tokens)
        ]
    }
