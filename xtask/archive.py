"""Makes this system's release archive, for `cargo xtask dist` and the workflows.

It is laid out as a prefix, so that unpacking it into `/usr/local` installs it.
"""

import argparse
import hashlib
import json
import platform
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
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
    # Debian names the authors in a file of its own.
    for notice in [nats / "LICENSE", *nats.glob("copyright")]:
        shutil.copyfile(notice, place(f"share/doc/opgate/nats-server/{notice.name}"))
    for shell, path in COMPLETIONS.items():
        place(path).write_bytes(output(prefix / f"bin/opgate{EXE}", "completions", shell).encode())
    if SYSTEM == "linux":
        for unit in (REPOSITORY / "deploy/systemd").iterdir():
            shutil.copyfile(unit, place(f"lib/systemd/system/{unit.name}"))
    for file in output("git", "ls-files", *DOCUMENTS).splitlines():
        shutil.copyfile(REPOSITORY / file, place(f"share/doc/opgate/{file}"))


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def pack(prefix: Path, out: Path, level: int) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    if SYSTEM == "windows":
        return Path(shutil.make_archive(str(out / prefix.name), "zip", prefix.parent, prefix.name))
    archive = out / f"{prefix.name}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=level) as tar:
        tar.add(prefix, prefix.name, filter=owned_by_root)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help="the folder of Opgate's built programs")
    parser.add_argument("--nats", type=Path, required=True, help="a release of NATS: unpacked, or with its SHA256SUMS")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the archive and its checksum")
    parser.add_argument("--level", type=int, default=9, help="gzip's level of compression")
    options = parser.parse_args()

    workspace = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1"))["packages"]
    packages = [package for package in workspace if package["name"] not in NOT_PRODUCT]
    targets = [target for package in packages for target in package["targets"] if target["kind"] == ["bin"]]
    programs = [options.binaries / f"{target['name']}{EXE}" for target in targets]
    name = f"opgate-{packages[0]['version']}-{ARCH}-{SYSTEM}"
    with tempfile.TemporaryDirectory() as work:
        nats = options.nats if options.nats.is_dir() else unpack_nats(options.nats, Path(work, "nats"))
        lay_out(Path(work, name), programs, nats)
        archive = pack(Path(work, name), options.out.resolve(), options.level)
    archive.with_name(f"{archive.name}.sha256").write_bytes(f"{checksum_line(archive)}\n".encode())
    print(archive)


if __name__ == "__main__":
    main()
