import os
import sys
import threading
import webbrowser


def open_link(url: str) -> None:
    """Open a URL in a browser. Do nothing without a desktop, where a text browser would take over the terminal."""
    if sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        # Some browsers do not return until their window closes.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
