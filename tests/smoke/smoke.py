"""Tries a release archive on this system: scripts, signals, locks, the private NATS and, on Windows, the service."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import windows_service
from shop import PATIENCE_SECONDS, Shop, is_running, open_shop, until

CONFIG = Path(__file__).resolve().with_name("opgate.yaml")

if sys.platform == "win32":
    # Ctrl-Break is the only console event that can be sent to one process group.
    STOP, OWN_GROUP = signal.CTRL_BREAK_EVENT, subprocess.CREATE_NEW_PROCESS_GROUP
else:
    STOP, OWN_GROUP = signal.SIGTERM, 0


class Opgate:
    def __init__(self, program: Path, directory: Path, shop: Shop) -> None:
        self.program, self.directory, self.shop = program, directory, shop
        self.variables = os.environ | shop.variables | {"OPGATE_CONFIG": str(CONFIG)}

    def command(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.program, *arguments],
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            check=False,
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )

    @contextmanager
    def running(self) -> Iterator[subprocess.Popen[bytes]]:
        """Starts `opgate run`, and kills it after the block if it is still there."""
        command = [str(self.program), "run"]
        with subprocess.Popen(command, cwd=self.directory, env=self.variables, creationflags=OWN_GROUP) as process:
            try:
                until("Opgate to be ready", lambda: process.poll() is not None or self.shop.is_ready())
                assert process.poll() is None, "Opgate ended as it started"
                yield process
            finally:
                process.kill()


def children(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    return list(psutil.Process(process.pid).children(recursive=True))


def check_run(opgate: Opgate, shop: Shop) -> None:
    with opgate.running() as process:
        print("a script in a worker process delivers small and large documents")
        shop.order(20)
        shop.order(note="x" * 3_000_000)
        shop.wait_for_orders()

        print("a script that is stuck in a built-in is stopped")
        shop.database.orders.insert_one({"_id": "stuck", "stuck": True})
        until("a dead letter", lambda: "`timeout`" in opgate.command("dead-letters", "list").stdout)

        print("the data directory is locked")
        second = opgate.command("run", "--listen", "127.0.0.1:0")
        assert second.returncode == 1 and "another `opgate run`" in second.stderr, second

        print("the archive's nats-server is used, and is replaced when it is killed")
        [nats] = [child for child in children(process) if is_running(child) and "nats-server" in child.name()]
        assert Path(nats.exe()).parent.samefile(opgate.program.parent), nats.exe()
        nats.kill()
        shop.order(20)
        shop.wait_for_orders()

        print("when Opgate is killed with a backlog, its children end")
        shop.webhook.is_down = True
        shop.order(20)
        until("the webhook to refuse an order", lambda: shop.webhook.refusals)
        left = children(process)
        process.kill()
        until("the children to end", lambda: not any(map(is_running, left)))

    print("a restart delivers the backlog and the changes made meanwhile")
    shop.order(20)
    shop.webhook.is_down = False
    with opgate.running() as process:
        shop.wait_for_orders()

        print("a signal stops it cleanly")
        left = children(process)
        process.send_signal(STOP)
        assert process.wait(PATIENCE_SECONDS) == 0
        until("the children to end", lambda: not any(map(is_running, left)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--mongod", type=Path, required=True, help="the MongoDB server's program")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="opgate smoke ", ignore_cleanup_errors=True) as temporary:
        directory = Path(temporary)
        shutil.unpack_archive(options.archive, directory)
        [unpacked] = directory.iterdir()
        for program in (unpacked / "bin").iterdir():
            subprocess.run([program, "--version"], check=True)
        with open_shop(options.mongod, directory / "mongo") as shop:
            opgate = Opgate(unpacked / "bin" / ("opgate.exe" if sys.platform == "win32" else "opgate"), directory, shop)
            example = opgate.command("test", "-c", unpacked / "share/doc/opgate/examples/post-inserts.yaml")
            assert example.returncode == 0, example
            check_run(opgate, shop)
            if sys.platform == "win32":
                windows_service.check(unpacked, CONFIG, shop)
    print("the smoke test passed")


if __name__ == "__main__":
    main()
