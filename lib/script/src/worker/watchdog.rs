//! Ends a worker whose call has passed its time limit and goes on running.
//!
//! QuickJS can be interrupted only between the steps of a script and in a few built-ins. Others, such as `sort` on a
//! huge sparse array or `indexOf` on a long string, run for minutes or days. Only the end of the process stops those.

use std::{thread, time::Duration};

use super::parent::Parent;
use crate::{
    error::ScriptError,
    system::{WorkerProcess, process_cpu_time},
};

const CHECK_EVERY: Duration = Duration::from_millis(20);
/// CPU time in which QuickJS may still stop the call by itself, which keeps the worker and its other scripts.
const GRACE: Duration = Duration::from_millis(30);
/// After this much CPU time in one call, the worker takes a low priority. Otherwise one such call for each core
/// would delay everything else on the machine.
const SLOW: Duration = Duration::from_millis(30);

/// The engine's thread must unpark this one when a turn begins.
pub fn run(parent: &Parent) -> ! {
    let process = WorkerProcess::current();
    // The code that ran at the last check, and the CPU time when it was first seen.
    let mut seen = None;
    loop {
        thread::sleep(CHECK_EVERY);
        if process.has_lost_parent() {
            std::process::exit(0);
        }
        // With this lock held no answer is added, so the running call is the one that comes after the answers.
        let progress = parent.progress();
        let Some(timeout) = progress.timeout else {
            drop(progress);
            thread::park();
            continue;
        };
        let now = process_cpu_time();
        match (parent.running(), seen) {
            (Some(running), Some((earlier, since))) if running == earlier => {
                if now.saturating_sub(since) > SLOW {
                    process.lower_priority();
                }
                if now.saturating_sub(since) > timeout.saturating_add(GRACE) {
                    parent.exit_with(progress, &ScriptError::Timeout(timeout));
                }
            }
            (running, _) => seen = running.map(|running| (running, now)),
        }
    }
}
