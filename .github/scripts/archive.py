"""Makes this system's release archive, in the layout of `cargo xtask dist`, which runs only on Linux."""

import argparse
import hashlib
import json
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# Rust's names for them.
SYSTEM = {"Linux": "linux", "Darwin": "macos", "Windows": "windows"}[platform.system()]
ARCH = {"AMD64": "x86_64", "arm64": "aarch64", "ARM64": "aarch64"}.get(platform.machine(), platform.machine())
EXE = ".exe" if SYSTEM == "windows" else ""

NOT_PRODUCT = ["opgate-tests", "xtask"]
COMPLETIONS = {
    "bash": "share/bash-completion/completions/opgate",
    "fish": "share/fish/vendor_completions.d/opgate.fish",
    "zsh": "share/zsh/site-functions/_opgate",
}
DOCUMENTS = ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "docs", "examples", "deploy/helm"]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=REPOSITORY, encoding="utf-8")


def checksum_line(file: Path) -> str:
    return f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}"


def unpack_nats(archive: Path, directory: Path) -> Path:
    if checksum_line(archive) not in archive.with_name("SHA256SUMS").read_text("utf-8").splitlines():
        raise SystemExit(f"error: {archive} does not match the SHA256SUMS beside it")
    shutil.unpack_archive(archive, directory)
    [release] = directory.iterdir()
    return release


def lay_out(prefix: Path, programs: list[Path], nats: Path) -> None:
    def place(path: str) -> Path:
        (prefix / path).parent.mkdir(parents=True, exist_ok=True)
        return prefix / path

    for program in [*programs, nats / f"nats-server{EXE}"]:
        shutil.copyfile(program, place(f"bin/{program.name}")).chmod(0o755)
    shutil.copyfile(nats / "LICENSE", place("share/doc/opgate/nats-server/LICENSE"))
    for shell, path in COMPLETIONS.items():
        place(path).write_bytes(output(prefix / f"bin/opgate{EXE}", "completions", shell).encode())
    if SYSTEM == "linux":
        for unit in (REPOSITORY / "deploy/systemd").iterdir():
            shutil.copyfile(unit, place(f"lib/systemd/system/{unit.name}"))
    for file in output("git", "ls-files", *DOCUMENTS).splitlines():
        shutil.copyfile(REPOSITORY / file, place(f"share/doc/opgate/{file}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help="the folder of Opgate's built programs")
    parser.add_argument("--nats", type=Path, required=True, help="a release of NATS, with its SHA256SUMS beside it")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the archive and its checksum")
    options = parser.parse_args()

    workspace = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1"))["packages"]
    packages = [package for package in workspace if package["name"] not in NOT_PRODUCT]
    targets = [target for package in packages for target in package["targets"] if target["kind"] == ["bin"]]
    programs = [options.binaries / f"{target['name']}{EXE}" for target in targets]
    name = f"opgate-{packages[0]['version']}-{ARCH}-{SYSTEM}"
    with tempfile.TemporaryDirectory() as work:
        lay_out(Path(work, name), programs, unpack_nats(options.nats, Path(work, "nats")))
        kind, base = "zip" if SYSTEM == "windows" else "gztar", str(options.out.resolve() / name)
        archive = Path(shutil.make_archive(base, kind, work, name, owner="root", group="root"))
    archive.with_name(f"{archive.name}.sha256").write_bytes(f"{checksum_line(archive)}\n".encode())
    print(archive)


if __name__ == "__main__":
    main()
