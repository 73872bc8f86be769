//! What a process needs on Windows: requests to stop, and children that end with it.

use std::{io, ptr};

use tokio::{
    signal::windows::{CtrlBreak, CtrlC, CtrlClose, CtrlShutdown, ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown},
    sync::Notify,
};
use windows_sys::Win32::System::{
    JobObjects::{
        AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
        JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
    },
    Threading::GetCurrentProcess,
};

static REQUESTED: Notify = Notify::const_new();

/// Acts as Ctrl-C does, for the service manager. A request that comes before anything listens is kept.
pub fn request_stop() {
    REQUESTED.notify_one();
}

pub(crate) struct StopRequests(CtrlC, CtrlBreak, CtrlClose, CtrlShutdown);

impl StopRequests {
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self(ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?))
    }

    pub(crate) async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
            _ = self.2.recv() => {}
            _ = self.3.recv() => {}
            () = REQUESTED.notified() => {}
        }
    }
}

/// Puts this process, and so each that it starts, in a job whose processes are killed when its last handle is closed.
/// The only handle stays open until this process ends, however that happens.
pub(crate) fn end_children_with_this_process() -> io::Result<()> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    let size = size_of_val(&limits) as u32;
    // SAFETY: a job needs no attributes or name, its handle is checked before use, and `limits` has the stated size.
    let is_done = unsafe {
        let job = CreateJobObjectW(ptr::null(), ptr::null());
        !job.is_null()
            && SetInformationJobObject(job, JobObjectExtendedLimitInformation, (&raw const limits).cast(), size) != 0
            && AssignProcessToJobObject(job, GetCurrentProcess()) != 0
    };
    if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
}
