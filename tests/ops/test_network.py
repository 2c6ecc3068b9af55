import errno
import os
import socket
import ssl
import struct
import threading

import pytest

from taktio import Exec, gather, ops
from tests.support import caught, socket_pair


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6, socket.AF_UNIX])
def test_connect_accept_and_echo(run, family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = {socket.AF_INET: ("127.0.0.1", 0), socket.AF_INET6: ("::1", 0), socket.AF_UNIX: "sock"}[family]

    async def program():
        with socket.create_server(address, family=family) as listener, socket.socket(family) as client:
            (server, peer), _ = await gather(
                ops.Accept(listener), ops.Connect(client, listener.getsockname())
            )
            with server:
                assert peer == client.getsockname() and not server.get_inheritable()
                assert await ops.Send(client, b"hello") == 5
                await ops.Close(client)
                return [await ops.Recv(server, size) for size in (0, 2, 2**40, 1)]

    assert run(program()) == [b"", b"he", b"llo", b""]


@pytest.mark.parametrize("mode", [None, 0.0, 30.0])
def test_a_sockets_blocking_mode_neither_matters_nor_changes(backend, mode):
    async def receive(sock, total):
        received = b""
        while len(received) < total:
            received += await ops.Recv(sock, 65536)
        return received

    with socket_pair() as (near, far):
        near.settimeout(mode)
        far.settimeout(mode)
        first, second = b"a" * 1_000_000, b"b" * 1_000_000
        received, _, _ = Exec(gather(receive(near, 2_000_000), ops.Send(far, first), ops.Send(far, second)))
        assert received == first + second
        assert near.gettimeout() == far.gettimeout() == mode


def test_connecting_leaves_a_mode_that_a_duplicate_set(backend):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock, sock.dup() as duplicate:
        duplicate.setblocking(False)
        Exec(ops.Connect(sock, listener.getsockname()))
        assert not os.get_blocking(duplicate.fileno())


def test_connecting_a_socket_that_others_may_be_using_never_changes_its_mode(backend, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock:
        sock.connect(address := listener.getsockname())
        monkeypatch.setattr(socket.socket, "setblocking", lambda *_: pytest.fail("the mode was changed"))
        for used in sock, listener:
            assert Exec(caught(ops.Connect(used, address))).errno == errno.EISCONN


def test_names_resolve_off_the_loop(backend, monkeypatch):
    threads, real = [], socket.getaddrinfo

    def recording(host, *rest, **options):
        threads.append(threading.current_thread())
        return real("127.0.0.1", *rest, **options)

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        monkeypatch.setattr(socket, "getaddrinfo", recording)
        Exec(ops.Connect(client, ("tool.test", listener.getsockname()[1])))
        assert client.getpeername() == listener.getsockname()
    assert threads and threading.current_thread() not in threads


def test_each_address_of_a_name_is_tried(backend, monkeypatch):
    def resolve_to(*servers):
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", server.getsockname()) for server in servers]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)

    with socket.socket() as unheard, socket.create_server(("127.0.0.1", 0)) as listener:
        unheard.bind(("127.0.0.1", 0))
        resolve_to(unheard, unheard, listener)
        with socket.socket() as client:
            Exec(ops.Connect(client, ("tool.test", 1)))
            assert client.getpeername() == listener.getsockname()
        resolve_to(unheard, unheard)
        with socket.socket() as client, pytest.raises(ConnectionRefusedError, match="tool") as raised:
            Exec(ops.Connect(client, ("tool.test", 1)))
        assert raised.value.__notes__ == ["127.0.0.1 was tried too: Connection refused"]


def test_a_full_unix_backlog_is_waited_out(backend):
    async def accept_all(listener):
        for _ in range(5):
            (await ops.Accept(listener))[0].close()

    async def connect(address):
        with socket.socket(socket.AF_UNIX) as client:
            await ops.Connect(client, address)
            return await ops.Recv(client, 1)

    with socket.create_server("", family=socket.AF_UNIX, backlog=0) as listener:
        assert (
            Exec(gather(*(connect(listener.getsockname()) for _ in range(5)), accept_all(listener)))[:5]
            == [b""] * 5
        )


def test_errors_are_pythons(run):
    async def program():
        with socket.socket() as unheard, socket.socket() as client:
            unheard.bind(("127.0.0.1", 0))
            assert isinstance(
                await caught(ops.Connect(client, unheard.getsockname())), ConnectionRefusedError
            )
            assert (await caught(ops.Accept(unheard))).errno == errno.EINVAL
        assert (await caught(ops.Recv(client, 1))).errno == errno.EBADF
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as client,
        ):
            server, _ = await ops.Accept(listener)
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.close()
            assert isinstance(await caught(ops.Recv(client, 1)), ConnectionResetError)
            assert isinstance(await caught(ops.Send(client, b"x")), BrokenPipeError)

    run(program())


def test_a_tls_socket_is_refused_because_its_descriptor_is_not_encrypted():
    wrapped = ssl.create_default_context().wrap_socket(socket.socket(), server_hostname="tool.test")
    with wrapped, pytest.raises(TypeError, match="plain socket"):
        ops.Send(wrapped, b"secret")
