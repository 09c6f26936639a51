"""An HTTP server that passes requests to another one on loopback."""

import http.client
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOP_BY_HOP = {"connection", "content-length", "transfer-encoding", "expect", "accept-encoding"}


class Forwarder(BaseHTTPRequestHandler):
    def forward(self, port, method, path, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()

    def reply(self, status, headers, body):
        is_head = self.command == "HEAD"
        self.send_response_only(status)
        for name in headers.keys() - HOP_BY_HOP:
            self.send_header(name, headers[name])
        self.send_header("content-length", headers.get("content-length", 0) if is_head else len(body))
        self.end_headers()
        self.wfile.write(b"" if is_head else body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def serve(port, handler):
    Server(("127.0.0.1", port), handler).serve_forever()
