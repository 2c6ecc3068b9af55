"""Loopback servers that say exactly the bytes a test gives them, a thread for each connection."""

import gzip
import json
import select
import socket
import struct
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import brotli
import zstandard

SSE = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
ENCODERS = {
    "gzip": partial(gzip.compress, compresslevel=1),
    "deflate": partial(zlib.compress, level=1),
    "br": partial(brotli.compress, quality=1),
    "zstd": zstandard.compress,
}


def reply(body=b"ok", lines=b"", status=200):
    return b"HTTP/1.1 %d Fine\r\n%bContent-Length: %d\r\n\r\n%b" % (status, lines, len(body), body)


def json_reply(value, status=200):
    return reply(json.dumps(value).encode(), b"Content-Type: application/json\r\n", status)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    sock: socket.socket
    file: object
    peer: tuple
    body: bytes = b""

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            self.body = self.file.read(int(self.headers.get("content-length", 0)))
            return
        while size := int(self.file.readline(), 16):
            self.body += self.file.read(size + 2)[:-2]
        self.file.readline()


def hang_up(seen):
    seen.sock.shutdown(socket.SHUT_RDWR)


def reset(seen):
    seen.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raise ConnectionResetError


def after(signal):
    """A step that waits for an event or a barrier."""

    def wait(seen):
        signal.wait(20)

    return wait


def echo(seen):
    return reply(seen.body or seen.target.encode())


def relay(seen):
    """What a proxy does with CONNECT. It only ever leads to loopback."""
    with socket.create_connection(("127.0.0.1", int(seen.target.rpartition(":")[2]))) as far:
        seen.sock.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        pipe(seen.sock, far)


def pipe(near, far):
    while True:
        for source in select.select([near, far], [], [])[0]:
            if not (data := source.recv(65536)):
                raise ConnectionResetError
            (far if source is near else near).sendall(data)


class Server:
    """Answers each request by `script`: bytes are sent, and a function is called for more of the script."""

    def __init__(self, *script, tls=None, reads_body=True, path=None):
        self.script, self.tls, self.reads_body = script, tls, reads_body
        self.requests, self.accepted, self.closed = [], [], []
        self.listener = socket.create_server(
            path or ("127.0.0.1", 0), family=socket.AF_UNIX if path else socket.AF_INET, backlog=1024
        )
        self.port = None if path else self.listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.stopping, self.changed = threading.Event(), threading.Condition()
        self.acceptor = threading.Thread(target=self.accept, daemon=True)
        self.acceptor.start()

    @property
    def connections(self):
        return len(self.accepted)

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, 20)

    def note(self, records, record):
        with self.changed:
            records.append(record)
            self.changed.notify_all()

    def wait_all_closed(self):
        self.wait_until(lambda: self.accepted and len(self.closed) == len(self.accepted))

    def stop(self):
        self.stopping.set()
        with socket.socket(self.listener.family) as sock:
            sock.connect(self.listener.getsockname())
        self.acceptor.join()
        self.listener.close()
        for sock in self.accepted:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def accept(self):
        while True:
            sock = self.listener.accept()[0]
            if self.stopping.is_set():
                return sock.close()
            if self.port:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if self.tls:
                with suppress(OSError):
                    sock = self.tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            self.accepted.append(sock)
            threading.Thread(target=self.converse, args=[sock], daemon=True).start()

    def converse(self, sock):
        with suppress(OSError, ValueError), sock:
            self.talk(sock)
        self.note(self.closed, sock)

    def talk(self, sock):
        with sock.makefile("rb") as file:
            while line := file.readline():
                method, target, _ = line.decode().split()
                seen = Seen(method, target, {}, sock, file, sock.getpeername())
                while line := file.readline().strip():
                    name, _, value = line.decode("latin-1").partition(": ")
                    assert name.lower() not in seen.headers
                    seen.headers[name.lower()] = value
                if self.reads_body:
                    seen.read_body()
                self.note(self.requests, seen)
                self.play(self.script, seen)

    def play(self, step, seen):
        if isinstance(step, bytes):
            seen.sock.sendall(step)
        elif callable(step):
            self.play(step(seen), seen)
        elif step is not None:
            for each in step:
                self.play(each, seen)
