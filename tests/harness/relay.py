"""A proxy on loopback that leads to one server, whatever is asked of it, and that a test can cut off."""

import contextlib
import select
import socket
import socketserver
import threading


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        first = self.connection.recv(1, socket.MSG_PEEK)
        if first == b"C":
            self.server.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        elif first == b"\5":  # SOCKS5, without a login and with a host's name.
            self.connection.recv(256)
            self.wfile.write(b"\5\0")
            self.server.asked.append(self.connection.recv(512)[5:-2].decode())
            self.wfile.write(b"\5\0\0\1" + bytes(6))
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.leads_to)) as server:
            other = {self.connection: server, server: self.connection}
            while not self.server.is_down:
                for ready in select.select(other, [], [], 0.05)[0]:
                    if not (data := ready.recv(65536)):
                        return
                    other[ready].sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    """It speaks HTTP's CONNECT and SOCKS5, and passes anything else straight on."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.leads_to, self.asked, self.is_down = port, [], False
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.is_down = True
        self.shutdown()
        self.server_close()
