"""Stands before a catalog or a store, and gives false answers on request.

Usage: proxy.py PORT SERVER_PORT

A PUT to /_proxy/lie sets the answer, as JSON; `null` ends it. Its keys:

    status, headers, body   The answer. In a header, {path} stands for the request's path.
    only                    It is given only to requests whose method, path, action or body holds this text.
    forwards                The server gets the request all the same.
    as_get                  The server gets a GET in its place, and answers that.
    adds                    The server answers, and these keys are added to its JSON object.
    hangs_up                The connection is closed without an answer.
    times                   It is given this often at most.

A PUT to /_proxy/requests returns the latest requests, and one to /_proxy/count how often the answer was given.
"""

import collections
import json
import sys
import threading

from forwarding import HOP_BY_HOP, Forwarder, serve

PORT, SERVER_PORT = map(int, sys.argv[1:])
LOCK = threading.Lock()
STATE = {"lie": None, "count": 0}
REQUESTS = collections.deque(maxlen=2000)


def take_lie(request):
    with LOCK:
        lie = STATE["lie"]
        if lie is None or lie.get("only", "") not in request or STATE["count"] == lie.get("times"):
            return None
        STATE["count"] += 1
        return lie


class Proxy(Forwarder):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.startswith("/_proxy/"):
            return self.reply(200, {}, json.dumps(self.obey(body)).encode())
        text = body[:100_000].decode(errors="replace")
        headers = {name.lower(): value for name, value in self.headers.items()}
        REQUESTS.append({"method": self.command, "path": self.path, "headers": headers, "body": text})
        lie = take_lie(f"{self.command} {self.path} {headers.get('x-amz-target', '')} {text}")
        if lie is None:
            return self.reply(*self.ask_server(self.command, body))
        if lie.get("hangs_up"):
            return None
        if lie.get("as_get"):
            return self.reply(*self.ask_server("GET", b""))
        if "adds" in lie:
            status, headers, answer = self.ask_server(self.command, body)
            answer = json.dumps(json.loads(answer) | lie["adds"]).encode() if status == 200 else answer
            return self.reply(status, headers, answer)
        if lie.get("forwards"):
            self.ask_server(self.command, body)
        headers = {name: value.replace("{path}", self.path) for name, value in lie.get("headers", {}).items()}
        return self.reply(lie["status"], headers, lie.get("body", "").encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def obey(self, body):
        with LOCK:
            if self.path == "/_proxy/lie":
                STATE.update(lie=json.loads(body), count=0)
            return list(REQUESTS) if self.path == "/_proxy/requests" else STATE["count"]

    def ask_server(self, method, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_BY_HOP}
        return self.forward(SERVER_PORT, method, self.path, headers, body)


serve(PORT, Proxy)
