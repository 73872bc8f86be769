"""An example webhook. It prints each event as one line, after the path that it was sent to."""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock

PRINTING = Lock()


class Receiver(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with PRINTING:
            for event in body if isinstance(body, list) else [body]:
                print(self.path, json.dumps(event))
            sys.stdout.flush()
        # Answer only once the work is done: Opgate sends again whatever got no 2xx.
        self.accept()

    def do_GET(self) -> None:
        self.accept()

    def accept(self) -> None:
        self.send_response_only(HTTPStatus.NO_CONTENT)
        self.end_headers()


class Server(ThreadingHTTPServer):
    # A `rest` sink opens up to 64 connections at once.
    request_queue_size = 128


if __name__ == "__main__":
    Server(("", 9000), Receiver).serve_forever()
