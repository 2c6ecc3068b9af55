import socket
import ssl
from datetime import datetime

import pytest
import trustme

from taktio import Exec, http
from taktio.http import Pool, Request, urls
from taktio.http.urls import Origin
from tests.http.servers import echo, hang_up, relay, reply


def get(url, **options):
    with Pool(**options) as pool:
        return Exec(Request("GET", url, pool=pool))


def test_tls_connections_are_kept(run, serve, authority):
    server = serve(echo, tls=authority.server())
    with Pool(verify=authority.file) as pool:
        assert [run(Request("POST", server.url, content=text, pool=pool)).text for text in "ab"] == ["a", "b"]
    assert server.connections == 1


def test_tls_1_2_and_a_body_that_ends_with_the_connection(serve, authority):
    context = authority.server()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    server = serve(b"HTTP/1.1 200 OK\r\n\r\nall", lambda seen: seen.sock.unwrap().close(), tls=context)
    assert get(server.url, verify=authority.client()).body == b"all"


def test_an_unknown_ca_is_refused_until_it_is_named(serve, authority, monkeypatch):
    server = serve(echo, tls=authority.server())
    with pytest.raises(http.TlsError, match="SSL_CERT_FILE"):
        Exec(Request("GET", server.url))
    assert not server.requests
    server.wait_all_closed()
    assert get(server.url, verify=False).status == 200
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert Exec(Request("GET", server.url)).status == 200


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"name": "other.test"}, "mismatch"), ({"not_after": datetime(2001, 1, 1)}, "expired")],
)
def test_a_bad_certificate_is_refused(serve, authority, options, reason):
    with pytest.raises(http.TlsError, match=reason):
        get(serve(echo, tls=authority.server(**options)).url, verify=authority.file)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_client_certificates(serve, authority, tmp_path, version):
    context, file = authority.server(), tmp_path / "me.pem"
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    authority.ca.configure_trust(context)
    server = serve(lambda seen: reply(seen.sock.getpeercert()["subjectAltName"][0][1].encode()), tls=context)
    with pytest.raises(FileNotFoundError, match=r"me\.pem"):
        Pool(cert=file, verify=authority.file)
    authority.ca.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(file)
    assert get(server.url, verify=authority.file, cert=file).text == "me.test"
    with pytest.raises(http.TlsError, match=r"client.* certificate"):
        get(server.url, verify=authority.file)
    trustme.CA().issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(file)
    with (
        http.Pool(verify=authority.file, cert=file) as pool,
        pytest.raises(http.TlsError, match="refused the client"),
    ):
        Exec(Request("POST", server.url, content=bytes(3_000_000), pool=pool))


def test_a_handshake_that_stalls_is_a_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(http.TimedOut) as caught:
        Exec(
            Request("GET", f"https://127.0.0.1:{silent.getsockname()[1]}", timeout=http.Timeout(connect=0.05))
        )
    assert caught.value.phase == "connect"


def test_http_goes_whole_to_the_proxy_in_the_environment(serve, monkeypatch):
    proxy, server = serve(echo), serve(echo)
    monkeypatch.setenv("HTTP_PROXY", f"me:pw@127.0.0.1:{proxy.port}")
    assert get(server.url + "/a?b").text == server.url + "/a?b"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
    assert get(server.url, trust_env=False).text == "/"
    monkeypatch.setenv("no_proxy", "localhost, 127.0.0.1")
    assert get(server.url).text == "/"


@pytest.mark.parametrize("proxy_tls", [False, True])
def test_https_goes_through_a_tunnel_and_each_side_sees_only_its_own_key(
    serve, authority, monkeypatch, proxy_tls
):
    proxy = serve(relay, tls=authority.server() if proxy_tls else None)
    server, body = serve(echo, tls=authority.server()), bytes(300_000)
    monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:pw@"))
    with Pool(verify=authority.file) as pool:
        for _ in range(2):
            assert (
                Exec(Request("POST", server.url, headers={"X-Key": "k"}, content=body, pool=pool)).body
                == body
            )
    (connect,) = proxy.requests
    assert (connect.method, set(connect.headers)) == ("CONNECT", {"host", "proxy-authorization"})
    assert "proxy-authorization" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("script", "words"), [(reply(status=407), "status 407"), (hang_up, "without answering")]
)
def test_a_refused_tunnel(serve, dead_port, script, words):
    proxy = serve(script)
    with pytest.raises(http.ProxyError, match=words) as caught:
        get(f"https://127.0.0.1:{dead_port}", proxy=proxy.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value)
    proxy.wait_all_closed()


def test_socks_is_refused_rather_than_bypassed(serve, monkeypatch, dead_port):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{dead_port}")
    with pytest.raises(http.ProxyError, match=r"ALL_PROXY.*SOCKS"):
        get(serve(echo).url)


@pytest.mark.parametrize(
    ("host", "covering", "others"),
    [
        ("api.a.test", "* a.test .a.test *.A.test a.test:80 http://a.test", "pi.a.test a.test:81 b.test"),
        ("127.0.0.2", "127.0.0.2 127.0.0.0/8 127.0.0.2:80", "127.0.0.1 127.1.0.0/16 ::1"),
        ("::1", "::1 [::1] [::1]:80", "[::1]:81 127.0.0.1"),
    ],
)
def test_no_proxy(monkeypatch, host, covering, others):
    monkeypatch.setenv("http_proxy", "127.0.0.1:1")
    for entry in covering.split() + others.split():
        monkeypatch.setenv("NO_PROXY", f"x.test,{entry},")
        assert (urls.proxy_variable(Origin("http", host, 80)) == ("", "")) == (entry in covering.split()), (
            entry
        )
