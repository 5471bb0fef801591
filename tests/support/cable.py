"""A TCP relay on this machine, which a test can cut."""

import contextlib
import socket
import threading


class Cable:
    def __init__(self, target_port, host="127.0.0.1"):
        self.target_port, self.is_cut, self._ends = target_port, False, []
        self._listener = socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target_port)) as far:
            self._ends += [near, far]
            if not self.is_cut:
                threading.Thread(target=_copy, args=(near, far), daemon=True).start()
                _copy(far, near)
            self._ends.remove(near)
            self._ends.remove(far)


def _copy(source, target):
    with contextlib.suppress(OSError):
        # Else the second of two small writes waits 40 ms for the first one's acknowledgement.
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
