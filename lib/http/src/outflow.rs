//! Notes whether all that was written to a connection has left the process, which hyper does not tell.

use std::{
    io::{IoSlice, Result, Write as _},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use hyper::rt::{Read, ReadBufCursor, Write};

/// Parts up to this total size are joined and written as one, because the kernel takes longer over a vectored write
/// than the copy does.
const MAX_JOINED_BYTES: usize = 2048;

pub struct Outflow<T> {
    pub io: T,
    /// Set from a write until the next flush has ended. hyper flushes once it has written all that it holds.
    pub has_unsent: Arc<AtomicBool>,
}

impl<T: Read + Unpin> Read for Outflow<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<T: Write + Unpin> Write for Outflow<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        self.has_unsent.store(true, Ordering::Relaxed);
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        if parts.iter().map(|part| part.len()).sum::<usize>() <= MAX_JOINED_BYTES {
            let mut joined = [0; MAX_JOINED_BYTES];
            let length = joined.as_mut_slice().write_vectored(parts)?;
            return self.poll_write(context, &joined[..length]);
        }
        self.has_unsent.store(true, Ordering::Relaxed);
        Pin::new(&mut self.io).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(Pin::new(&mut self.io).poll_flush(context))?;
        self.has_unsent.store(false, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
