//! Ports, names and paths that do not collide with those of another test, in this process or another.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;

use tokio::net::TcpSocket;

/// Below the kernel's ephemeral range, so no outgoing connection takes a port while its server restarts.
const PORTS: Range<u16> = 12_000..27_000;
const BLOCK: u16 = 50;

/// A loopback port that no other test is given while this process lives.
pub fn free_port() -> u16 {
    static UNUSED: Mutex<Range<u16>> = Mutex::new(0..0);
    let mut unused = UNUSED.lock().unwrap();
    loop {
        match unused.next() {
            Some(port) if is_free(port) => return port,
            Some(_) => {}
            None => *unused = reserve_block(),
        }
    }
}

/// Binds without listening. A child that another thread is starting holds a copy of this socket until it execs, and a
/// copy that listened would keep the port from its server.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], port).into()).is_ok()
}

fn reserve_block() -> Range<u16> {
    let locks = std::env::temp_dir().join(format!("opgate-test-ports-{}", rustix::process::getuid().as_raw()));
    std::fs::create_dir_all(&locks).unwrap();
    for first in PORTS.step_by(BLOCK.into()) {
        let lock = File::create(locks.join(first.to_string())).unwrap();
        if lock.try_lock().is_ok() {
            // The kernel releases the lock when this process ends.
            std::mem::forget(lock);
            return first..first + BLOCK;
        }
    }
    panic!("every port in {PORTS:?} is reserved by another test run");
}

/// `prefix` with a random lower-case suffix: a valid database, collection, index or route name.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}_{:012x}", fastrand::u64(..1 << 48))
}

/// The root of the checkout.
pub fn repository() -> PathBuf {
    // Cargo sets this at run time too, which keeps a test binary usable from another checkout.
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    PathBuf::from(package).parent().expect("the package is inside the repository").to_owned()
}

/// A file under `tests/fixtures`.
pub fn fixture(path: &str) -> PathBuf {
    repository().join("tests/fixtures").join(path)
}
