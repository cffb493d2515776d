import asyncio
import socket

import pytest

from gymwright import GymwrightError
from gymwright.sandbox import Network
from gymwright.sandbox.proxy import Proxy

RULE = Network("allowlist", ["Files.Test.", "*.cdn.test", "127.0.1.0/24"])


@pytest.mark.parametrize("host", ["files.test", "FILES.test.", "a.b.cdn.test", "127.0.1.9"])
def test_allowed(host):
    assert RULE.allows(host)


@pytest.mark.parametrize(
    "host", ["a.files.test", "files.test.evil", "cdn.test", "evilcdn.test", "127.0.2.1", "a/.cdn.test", ""]
)
def test_not_allowed(host):
    assert not RULE.allows(host)


@pytest.mark.parametrize("host", ["https://a.test", "a.test:443", "*", ""])
def test_a_rule_takes_only_hosts(host):
    with pytest.raises(GymwrightError, match="not a host name"):
        Network("allowlist", [host])


async def status_of(proxy, request):
    ours, theirs = socket.socketpair()
    proxy.accept(theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    writer.write(request + b"\r\n\r\n")
    line = await reader.readline()
    writer.close()
    await proxy.close()
    return int(line.split()[1])


@pytest.mark.parametrize(
    "line", [b"\xff", b"GET / HTTP/1.1", b"CONNECT a:b HTTP/1.1", b"GET ftp://a HTTP/1.1"]
)
async def test_a_malformed_request(line):
    assert await status_of(Proxy(RULE), line) == 400


async def test_an_allowed_name_cannot_be_pointed_at_this_machine(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda *_: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address)]
        )
        request = b"CONNECT files.test:%d HTTP/1.1" % address[1]
        assert await status_of(proxy := Proxy(RULE), request) == 403
        assert proxy.refused == [f"files.test:{address[1]}"]
        assert await status_of(Proxy(Network("allowlist", ["files.test", "127.0.0.1"])), request) == 200
