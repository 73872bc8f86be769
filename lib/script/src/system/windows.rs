//! Windows. Its CPU clocks move in steps of about 16 ms.
//!
//! Slow work keeps its priority here. Windows gives a lower priority almost none of a busy core, so its route could stall.

use std::{
    io,
    os::windows::process::CommandExt,
    process::{Child, Command},
    time::Duration,
};

use windows_sys::Win32::{
    Foundation::FILETIME,
    System::Threading::{DETACHED_PROCESS, GetCurrentProcess, GetCurrentThread, GetProcessTimes, GetThreadTimes},
};

pub fn thread_cpu_time() -> Duration {
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: a thread's handle to itself is always valid, and each pointer is to a live `FILETIME`.
    unsafe { GetThreadTimes(GetCurrentThread(), &mut created, &mut exited, &mut kernel, &mut user) };
    duration(kernel) + duration(user)
}

pub fn process_cpu_time() -> Duration {
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: a process's handle to itself is always valid, and each pointer is to a live `FILETIME`.
    unsafe { GetProcessTimes(GetCurrentProcess(), &mut created, &mut exited, &mut kernel, &mut user) };
    duration(kernel) + duration(user)
}

fn duration(time: FILETIME) -> Duration {
    let hundreds_of_nanos = u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Duration::from_micros(hundreds_of_nanos / 10)
}

/// Starts this program again, without a console.
pub fn worker_command() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.creation_flags(DETACHED_PROCESS);
    Ok(command)
}

pub fn has_lowered_priority(_: &Child) -> bool {
    false
}

/// A worker's own process.
pub struct WorkerProcess;

impl WorkerProcess {
    pub fn current() -> Self {
        Self
    }

    /// Windows ends a worker with its parent, since both are in the job that `opgate_service::start` makes.
    pub fn has_lost_parent(&self) -> bool {
        false
    }

    pub fn lower_priority(&self) {}
}
