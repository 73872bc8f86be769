//! Two pipes, which a worker process gets as its standard input and output. For Windows.
//!
//! The parent uses them through Tokio's blocking threads. An asynchronous Windows pipe would belong to one runtime for
//! good, and a worker that has checked a script must go on to run it in another.

#[cfg(unix)]
use std::os::fd::OwnedFd as Owned;
#[cfg(windows)]
use std::os::windows::io::{AsHandle, OwnedHandle as Owned};
use std::{
    io::{self, PipeReader, PipeWriter, Write},
    process::Command,
};

use prost::Message;
use tokio::{fs::File, io::AsyncWriteExt};

use crate::wire;

pub struct ParentEnd {
    input: File,
    output: File,
}

pub struct WorkerEnd {
    input: PipeReader,
    output: PipeWriter,
}

pub fn pair() -> io::Result<(ParentEnd, WorkerEnd)> {
    let ((from_parent, to_worker), (from_worker, to_parent)) = (io::pipe()?, io::pipe()?);
    let file = |pipe: Owned| File::from_std(pipe.into());
    let parent = ParentEnd { input: file(from_worker.into()), output: file(to_worker.into()) };
    Ok((parent, WorkerEnd { input: from_parent, output: to_parent }))
}

impl ParentEnd {
    pub fn move_to_current_runtime(self) -> io::Result<Self> {
        Ok(self)
    }

    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.output.write_all(&wire::frame(message)).await?;
        self.output.flush().await
    }

    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        wire::read(&mut self.input).await
    }
}

impl WorkerEnd {
    /// The process that `command` starts finds this end with `inherited`.
    pub fn pass_to(self, command: &mut Command) {
        command.stdin(self.input).stdout(self.output);
    }

    #[cfg(windows)]
    pub fn inherited() -> io::Result<Self> {
        let input = io::stdin().as_handle().try_clone_to_owned()?;
        let output = io::stdout().as_handle().try_clone_to_owned()?;
        Ok(Self { input: input.into(), output: output.into() })
    }

    pub fn send(&self, message: &impl Message) -> io::Result<()> {
        (&self.output).write_all(&wire::frame(message))
    }

    pub fn receive<M: Message + Default>(&self) -> io::Result<M> {
        wire::read_blocking(&self.input)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use tokio::runtime::Builder;

    use super::*;

    #[test]
    fn messages_of_any_size_pass_in_any_runtime_until_the_parent_closes() {
        let (mut parent, worker) = pair().unwrap();
        let echo = thread::spawn(move || {
            loop {
                match worker.receive::<String>() {
                    Ok(message) => worker.send(&message).unwrap(),
                    Err(error) => return error.kind(),
                }
            }
        });
        for size in [0, 1, 5 << 20, 3] {
            Builder::new_current_thread().build().unwrap().block_on(async {
                let message = "x".repeat(size);
                parent.send(&message).await.unwrap();
                assert!(parent.receive::<String>().await.unwrap() == message, "{size} bytes");
            });
        }
        drop(parent);
        assert_eq!(echo.join().unwrap(), io::ErrorKind::UnexpectedEof);
    }

    #[tokio::test]
    async fn the_parent_notices_that_the_worker_has_ended() {
        let (mut parent, worker) = pair().unwrap();
        worker.send(&"last".to_owned()).unwrap();
        drop(worker);
        assert!(parent.send(&"late".to_owned()).await.is_err());
        assert_eq!(parent.receive::<String>().await.unwrap(), "last");
        assert_eq!(parent.receive::<String>().await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
