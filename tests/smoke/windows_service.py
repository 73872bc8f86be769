"""Installs, breaks and removes a Windows service. Needs an administrator."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
from shop import Shop, is_running, until


def check(unpacked: Path, config: Path, shop: Shop) -> None:
    name = f"opgate-smoke-{os.getpid()}"
    # The service's account can read this folder, and its path has a space.
    home = shutil.copytree(unpacked, Path(os.environ["PROGRAMFILES"]) / name)
    data = Path(os.environ["PROGRAMDATA"]) / name
    shutil.copy(config, home / "opgate.yaml")
    (home / "variables").write_text("".join(f"{key}={value}\n" for key, value in shop.variables.items()), "utf-16")

    def service(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(home / "bin/opgate.exe"), "service", *arguments, "--name", name]
        return subprocess.run(command, cwd=home, capture_output=True, check=False, encoding="utf-8", timeout=180)

    def processes() -> list[psutil.Process]:
        host = psutil.Process(psutil.win_service_get(name).pid())
        return [host, *host.children(recursive=True)]

    def exists() -> bool:
        return subprocess.run(["sc.exe", "query", name], capture_output=True, check=False).returncode == 0

    try:
        print("a service that cannot run is not installed")
        refused = service("install")
        assert refused.returncode != 0 and "MONGO_URI" in refused.stderr, refused
        until("the service to go", lambda: not exists())

        print("a service delivers, and keeps its data from other users")
        installed = service("install", "--env-file", "variables")
        assert installed.returncode == 0, installed
        assert "exists" in service("install").stderr
        until("the service to be ready", shop.is_ready)
        shop.order()
        shop.wait_for_orders()
        assert "BUILTIN\\Users" not in subprocess.check_output(["icacls", data], text=True)

        print("Windows restarts a service that is killed")
        killed = processes()
        killed[0].kill()
        until("its children to end", lambda: not any(map(is_running, killed)))
        shop.order()
        shop.wait_for_orders()

        print("uninstall stops it cleanly, and keeps its data")
        stopped = processes()
        removed = service("uninstall")
        assert removed.returncode == 0, removed
        until("the service to go", lambda: not exists() and not any(map(is_running, stopped)))
        assert "stopping" in (data / "opgate.log").read_text("utf-8")
    except BaseException:
        if (data / "opgate.log").exists():
            print((data / "opgate.log").read_text("utf-8"))
        raise
    finally:
        service("uninstall")
        for folder in home, data:
            shutil.rmtree(folder, ignore_errors=True)
