"""Makes uv use a PyTorch index for PyTorch's own packages only.

Such an index also has old copies of numpy and other packages. uv can tie only a direct dependency to an index, and
torch is often an indirect one. So uv is given a loopback index that knows only PyTorch's package names and redirects to
the real index.
"""

import contextlib
import http.client
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from pooldeck.environments import credentials, torch_builds
from pooldeck.errors import PooldeckError

_PYTORCH_PACKAGES = re.compile(
    r"torch(vision|audio|text|data|rec|ao|codec|-tensorrt|-no-python)?|xformers|fbgemm-gpu[\w-]*"
    r"|pytorch-triton[\w-]*|triton-(rocm|xpu)"
)


def is_pytorch_index(url: str) -> bool:
    """Return whether the index has torch. Other projects also name their indexes after CUDA versions."""
    if not (url.startswith("http") and torch_builds.variant_of_index(url)):
        return False
    request = urllib.request.Request(f"{credentials.without_login(url).rstrip('/')}/torch/")
    credentials.authorize(request, [url])
    is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    try:
        with opener.open(request, timeout=30):
            return True
    except urllib.error.HTTPError as error:
        if error.code in (401, 403, 404):
            return error.code == 401 or "pytorch" in url
        cause: object = error
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
    raise PooldeckError(
        f"{credentials.scrub(url)} does not answer ({cause}), and no other build of torch is taken in its place. "
        f"Check the network; {torch_builds.INDEX_VARIABLE} names a mirror of PyTorch's indexes."
    )


@contextlib.contextmanager
def filtered_indexes(urls: Sequence[str]) -> Iterator[list[str]]:
    """Serve a filtered loopback index for each URL, and yield their addresses."""

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            found = re.fullmatch(r"/(\d{1,3})/([\w-]+)/", self.path)
            if found and int(found[1]) < len(urls) and _PYTORCH_PACKAGES.fullmatch(found[2]):
                self.send_response(302)
                self.send_header(
                    "Location", f"{credentials.without_login(urls[int(found[1])]).rstrip('/')}/{found[2]}/"
                )
            else:
                self.send_response(404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        # uv asks for fifty packages at once.
        request_queue_size = 256

    if not urls:
        yield []
        return
    with Server(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}/{number}" for number in range(len(urls))]
        finally:
            server.shutdown()
