"""Runs a mail server and a webhook on loopback, and records what they receive."""

import contextlib
import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller

from tests.support.services import free_port


@contextlib.contextmanager
def mail_server(**options):
    class Handler:
        async def handle_DATA(self, server, session, envelope):
            box.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    box = SimpleNamespace(messages=[], port=free_port())
    controller = Controller(Handler(), "127.0.0.1", box.port, server_hostname="localhost", ready_timeout=30, **options)
    controller.start()
    try:
        yield box
    finally:
        controller.stop()


@contextlib.contextmanager
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            hook.tries += 1
            if hook.status == 200:
                hook.events += body.get("events", [])
                hook.texts.append(body["text"])
            self.send_response(hook.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook = SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/T0/s3cret", status=200, texts=[], tries=0)
        hook.events = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hook
        server.shutdown()
