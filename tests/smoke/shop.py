"""What the smoke test puts around Opgate: a MongoDB replica set, a webhook, and waits."""

import json
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil
from pymongo import MongoClient

PATIENCE_SECONDS = 90


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Webhook(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Receiver)
        self.orders: dict[int, Any] = {}
        self.is_down = False
        self.refusals = 0


class Receiver(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.is_down:
            self.server.refusals += 1
            self.send_response(503)
        else:
            self.server.orders[order["id"]] = order
            self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class Shop:
    def __init__(self, uri: str, webhook: Webhook) -> None:
        self.database = MongoClient[Any](uri).shop
        self.database.buyers.insert_one({"_id": "ada", "name": "Ada"})
        self.webhook = webhook
        self.address = f"127.0.0.1:{free_port()}"
        self.variables = {
            "MONGO_URI": uri,
            "WEBHOOK_URL": f"http://127.0.0.1:{webhook.server_port}/orders",
            "OPGATE_LISTEN": self.address,
            "OPGATE_SERVER": f"http://{self.address}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.expected: dict[int, Any] = {}

    def order(self, count: int = 1, note: str = "né") -> None:
        for number in range(len(self.expected), len(self.expected) + count):
            self.database.orders.insert_one({"_id": number, "note": note})
            self.expected[number] = {"id": number, "note": note, "buyer": "Ada"}

    def wait_for_orders(self) -> None:
        until("every order to arrive", lambda: self.webhook.orders.keys() >= self.expected.keys())
        assert self.webhook.orders == self.expected, "the webhook got other orders than were made"

    def is_ready(self) -> bool:
        with suppress(OSError), urllib.request.urlopen(f"http://{self.address}/readyz", timeout=5):
            return True
        return False


@contextmanager
def open_shop(mongod: Path, directory: Path) -> Iterator[Shop]:
    directory.mkdir()
    address = f"127.0.0.1:{(port := free_port())}"
    flags = ["--replSet=smoke", "--bind_ip=127.0.0.1", f"--port={port}", f"--logpath={directory / 'mongod.log'}"]
    with subprocess.Popen([mongod, "--dbpath", directory, *flags]) as server, Webhook() as webhook:
        try:
            admin = MongoClient[Any](address, directConnection=True, timeoutMS=PATIENCE_SECONDS * 1000).admin
            admin.command("replSetInitiate", {"_id": "smoke", "members": [{"_id": 0, "host": address}]})
            until("a primary", lambda: admin.command("hello")["isWritablePrimary"])
            threading.Thread(target=webhook.serve_forever, daemon=True).start()
            yield Shop(f"mongodb://{address}/?replicaSet=smoke", webhook)
        finally:
            server.kill()
