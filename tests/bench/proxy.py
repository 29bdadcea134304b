"""Ways to the real engine on which something goes wrong."""

import socket
import threading
from contextlib import suppress
from socketserver import ThreadingUnixStreamServer


class Proxy(ThreadingUnixStreamServer):
    """Passes everything on, and keeps the connections whose request held `marker`."""

    daemon_threads = True
    marker = b"/attach?"

    def __init__(self, path, engine_socket):
        super().__init__(str(path), None)
        self.url, self.marked, self._engine_socket = f"unix://{path}", [], str(engine_socket)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.socket(socket.AF_UNIX) as engine, suppress(OSError):
            engine.connect(self._engine_socket)
            threading.Thread(target=self._pass_requests, args=[client, engine], daemon=True).start()
            while (reply := engine.recv(65536)) and self._passes_replies(client):
                client.sendall(self._edited_reply(reply))

    def cut(self):
        """Breaks the marked connections."""
        for client in self.marked:
            client.shutdown(socket.SHUT_RDWR)

    def _passes_replies(self, client):
        return True

    def _edited(self, request):
        return request

    def _edited_reply(self, reply):
        return reply

    def _pass_requests(self, client, engine):
        with suppress(OSError):
            while request := client.recv(65536):
                if self.marker in request:
                    self.marked.append(client)
                engine.sendall(self._edited(request))
            engine.shutdown(socket.SHUT_WR)

    def close(self):
        self.shutdown()
        self.server_close()


class DeafToStarts(Proxy):
    """The reply to every `start` gets lost."""

    marker = b"/start HTTP"

    @property
    def dropped(self):
        return len(self.marked)

    def _passes_replies(self, client):
        return client not in self.marked


class Rewriting(Proxy):
    """Replaces `old` in every request. `new` is padded to its length, which the headers have announced."""

    def __init__(self, path, engine_socket, old, new):
        self._old, self._new = old, new.ljust(len(old))
        super().__init__(path, engine_socket)

    def _edited(self, request):
        return request.replace(self._old, self._new)


class RewritingReplies(Rewriting):
    """Replaces `old` in the engine's replies instead."""

    def _edited(self, request):
        return request

    def _edited_reply(self, reply):
        return reply.replace(self._old, self._new)


class SlowToSubscribe(Proxy):
    """Runs `meanwhile` before it passes on a request for events."""

    def __init__(self, path, engine_socket, meanwhile):
        self._meanwhile = meanwhile
        super().__init__(path, engine_socket)

    def _edited(self, request):
        if b"/events?" in request:
            self._meanwhile()
        return request
