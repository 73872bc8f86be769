//! A Unix socket, which a worker process gets as its standard input.

use std::{
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream as StdStream,
    },
    process::{Command, Stdio},
};

use prost::Message;
use tokio::{io::AsyncWriteExt, net::UnixStream, runtime};

use crate::wire;

pub struct ParentEnd {
    socket: UnixStream,
    /// The runtime that polls the socket.
    runtime: runtime::Id,
}

pub struct WorkerEnd(StdStream);

pub fn pair() -> io::Result<(ParentEnd, WorkerEnd)> {
    let (parent, worker) = StdStream::pair()?;
    parent.set_nonblocking(true)?;
    Ok((ParentEnd::register(parent)?, WorkerEnd(worker)))
}

impl ParentEnd {
    fn register(socket: StdStream) -> io::Result<Self> {
        Ok(Self { socket: UnixStream::from_std(socket)?, runtime: runtime::Handle::current().id() })
    }

    pub fn move_to_current_runtime(self) -> io::Result<Self> {
        if self.runtime == runtime::Handle::current().id() { Ok(self) } else { Self::register(self.socket.into_std()?) }
    }

    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.socket.write_all(&wire::frame(message)).await
    }

    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        wire::read(&mut self.socket).await
    }
}

impl WorkerEnd {
    /// The process that `command` starts finds this end with [`Self::inherited`].
    pub fn pass_to(self, command: &mut Command) {
        command.stdin(OwnedFd::from(self.0)).stdout(Stdio::null());
    }

    pub fn inherited() -> io::Result<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn send(&self, message: &impl Message) -> io::Result<()> {
        (&self.0).write_all(&wire::frame(message))
    }

    pub fn receive<M: Message + Default>(&self) -> io::Result<M> {
        wire::read_blocking(&self.0)
    }
}
