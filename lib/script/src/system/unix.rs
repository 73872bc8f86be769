//! Linux and macOS.

use std::{
    io,
    os::unix::process::{CommandExt, parent_id},
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use rustix::{
    process::{Pid, getpriority_process, setpriority_pgrp},
    time::{ClockId, clock_gettime},
};

pub fn thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

pub fn process_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

/// The nice value for slow work, which then gets about a tenth of a busy core. At the lowest priority it would get so
/// little that its route could stall for minutes.
pub fn low_priority() -> i32 {
    getpriority_process(None).unwrap_or_default() + 10
}

/// Starts this program again, in a process group of its own.
pub fn worker_command() -> io::Result<Command> {
    // On Linux this is the running program even after its file has been replaced.
    let program = if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0("opgate").process_group(0);
    Ok(command)
}

pub fn has_lowered_priority(worker: &Child) -> bool {
    getpriority_process(Some(Pid::from_child(worker)))
        .is_ok_and(|worker| getpriority_process(None).is_ok_and(|own| worker > own))
}

/// A worker's own process.
pub struct WorkerProcess {
    started_by: u32,
    low_priority: i32,
}

impl WorkerProcess {
    pub fn current() -> Self {
        Self { started_by: parent_id(), low_priority: low_priority() }
    }

    pub fn has_lost_parent(&self) -> bool {
        parent_id() != self.started_by
    }

    pub fn lower_priority(&self) {
        // The worker is alone in its group, and this reaches all its threads.
        let _ = setpriority_pgrp(None, self.low_priority);
    }
}
