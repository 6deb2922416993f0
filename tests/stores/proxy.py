"""A proxy on loopback that shows each request to a test, which may have its connection dropped."""

import contextlib
import re
import select
import socket
import socketserver
import threading

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1.1\r\n")
FAULTS = ("request", "answer", "end of the answer")


@contextlib.contextmanager
def proxy(port, decide):
    """Gives a port that leads to `port`. `decide(method, target)` returns what to lose, if any."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(address) as server:
                _relay(self.request, server, decide)

    address = ("127.0.0.1", port)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler, False) as listener:
        listener.daemon_threads = True
        listener.request_queue_size = 64
        listener.server_bind()
        listener.server_activate()
        threading.Thread(target=listener.serve_forever, args=[0.02]).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()


def _relay(client, server, decide):
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    fault = None
    while True:
        ready = select.select([client, server], [], [])[0][0]
        data = ready.recv(1 << 16)
        if not data:
            return
        if ready is client:
            if request := _REQUEST.match(data):
                fault = decide(request[1].decode(), request[2].decode())
            if fault == "request":
                return
            server.sendall(data)
        elif fault:
            client.sendall(data[:-20] if fault == "end of the answer" else b"")
            return
        else:
            client.sendall(data)
