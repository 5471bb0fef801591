import http.client
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pooldeck import Client, PooldeckError
from pooldeck.client.api import Api, ApiError, Unreachable
from pooldeck.client.config import SignIn, clean_url


@pytest.fixture
def answering():
    """Starts a server that gives these bytes for any request, and returns its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.server.answer)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:

        def start(answer):
            server.answer = answer
            return f"http://127.0.0.1:{server.server_port}"

        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield start
        server.shutdown()


def test_a_refusal_that_breaks_off_keeps_its_status(answering):
    url = answering(b"HTTP/1.1 500 Internal Server Error\r\nContent-Length: 100\r\n\r\n{")
    with pytest.raises(ApiError) as caught:
        Api(SignIn(url, "token")).get("me/")
    assert caught.value.status == 500


def test_tls_that_breaks_in_the_middle_of_an_answer_is_an_outage(answering, monkeypatch):
    def broken(*_):
        raise ssl.SSLError(1, "bad record mac")

    monkeypatch.setattr(http.client.HTTPResponse, "read", broken)
    with pytest.raises(Unreachable, match="bad record mac"):
        Api(SignIn(answering(b"HTTP/1.1 200 OK\r\n\r\n{}"), "token")).get("me/")


def test_runs_from_something_that_is_not_pooldeck_say_so(answering):
    with pytest.raises(PooldeckError, match="does not answer like a Pooldeck server"):
        Client(answering(b"HTTP/1.1 200 OK\r\n\r\n<html>Sign in</html>"), "token").runs()


@pytest.mark.parametrize("address", ["pooldeck..example", "https://.example", f"{'a' * 64}.example"])
def test_a_host_that_no_resolver_would_take_is_no_address(address):
    with pytest.raises(PooldeckError, match="not a server address"):
        clean_url(address)


@pytest.mark.parametrize("address", ["http://[::1]:8600", "https://pooldeck.example.", "http://my_node:8600/pooldeck"])
def test_unusual_addresses_are_kept(address):
    assert clean_url(address) == address
