//! The harness itself: no panic of a child goes unnoticed, and a port that it gives out can be used.

use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use opgate_tests::{Process, free_port, output};

const IS_CHILD: &str = "OPGATE_TEST_IS_CHILD";

/// This test binary as a service that loses a thread to a panic, and still exits with status 0.
fn panicking_service() -> Command {
    if std::env::var_os(IS_CHILD).is_some() {
        std::thread::spawn(|| panic!("a bug in the service")).join().ok();
        std::process::exit(0);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1");
    command
}

#[tokio::test]
#[should_panic(expected = "the log of `service` shows a panic")]
async fn a_panic_that_a_service_survives_fails_the_test() {
    let service = Process::spawn("service", panicking_service());
    assert!(service.exited().await.success());
}

#[tokio::test]
#[should_panic(expected = "a bug in the service")]
async fn a_panic_in_a_command_fails_the_test() {
    output(panicking_service()).await;
}

#[tokio::test]
#[should_panic(expected = "the test's own failure")]
async fn a_test_that_has_failed_keeps_its_own_message() {
    let service = Process::spawn("service", panicking_service());
    service.exited().await;
    panic!("the test's own failure");
}

#[test]
fn a_free_port_can_be_bound_while_other_threads_start_children() {
    let finished = AtomicBool::new(false);
    let taken = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !finished.load(Ordering::Relaxed) {
                Command::new("true").status().unwrap();
            }
        });
        let is_taken = |_: &usize| {
            std::thread::yield_now();
            TcpListener::bind(("127.0.0.1", free_port())).is_err()
        };
        let taken = (0..500).filter(is_taken).count();
        finished.store(true, Ordering::Relaxed);
        taken
    });
    assert_eq!(taken, 0);
}
