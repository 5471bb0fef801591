"""The first program in an engine's container, given to `python -c`. It fetches the runner, and becomes it.

A job may wait in its engine while the server is upgraded. So this text names no module of the package: it runs the
archive's own `__main__.py`. It must contain no dollar sign, which Kubernetes would expand.
"""

import base64
import http.client
import io
import os
import pathlib
import ssl
import sys
import tempfile
import time
import urllib.error
import urllib.request
import zipfile

if sys.hexversion < 0x03080000:
    sys.exit("The image's Python is older than 3.8. Use an image with a newer one.")
url = os.environ["POOLDECK_URL"]
request = urllib.request.Request(url + "/api/v1/install/runner.zip")
request.add_unredirected_header("Authorization", "Bearer " + os.environ["POOLDECK_RUNNER_TOKEN"])
context = None
if url.startswith("https:") and os.environ.get("POOLDECK_CERTIFICATE"):
    context = ssl.create_default_context(cadata=base64.b64decode(os.environ["POOLDECK_CERTIFICATE"]))
    # Only this key is trusted, under any name, and without its issuer.
    context.check_hostname, context.verify_flags = False, ssl.VerifyFlags(0x80000)
deadline = time.monotonic() + float(os.environ["POOLDECK_RUNNER_PATIENCE"])
while True:
    try:
        archive = urllib.request.urlopen(request, timeout=20, context=context).read()
        break
    except (OSError, http.client.HTTPException) as error:
        if time.monotonic() > deadline or (isinstance(error, urllib.error.HTTPError) and error.code < 500):
            sys.exit(" ".join(["It could not use the server at", url + ":", str(error)]))
        time.sleep(2)
folder = tempfile.mkdtemp(prefix="pooldeck-", dir=os.environ.get("POOLDECK_RUNNER_FOLDER"))
zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
# On GKE the driver is mounted here, and only NVIDIA's own images look for it. The loader reads its path at the exec.
for name, path in (("LD_LIBRARY_PATH", "/usr/local/nvidia/lib64"), ("PATH", "/usr/local/nvidia/bin")):
    if pathlib.Path(path).is_dir():
        os.environ[name] = ":".join(filter(None, [os.environ.get(name), path]))
os.execv(sys.executable, [sys.executable, folder])
