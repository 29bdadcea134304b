"""A way to the real engine on which the reply to every `start` gets lost."""

import socket
import threading
from contextlib import suppress
from socketserver import ThreadingUnixStreamServer


class DeafToStarts(ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, engine_socket):
        super().__init__(str(path), None)
        self.url, self.dropped, self._engine_socket = f"unix://{path}", 0, str(engine_socket)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        starting = threading.Event()
        with socket.socket(socket.AF_UNIX) as engine, suppress(OSError):
            engine.connect(self._engine_socket)
            threading.Thread(target=self._pass_requests, args=[client, engine, starting], daemon=True).start()
            while (reply := engine.recv(65536)) and not starting.is_set():
                client.sendall(reply)
            self.dropped += starting.is_set()

    def _pass_requests(self, client, engine, starting):
        with suppress(OSError):
            while request := client.recv(65536):
                if b"/start HTTP" in request:
                    starting.set()
                engine.sendall(request)
            engine.shutdown(socket.SHUT_WR)

    def close(self):
        self.shutdown()
        self.server_close()
