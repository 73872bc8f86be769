//! One request and its answer, within the pool's timeouts.

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::{HeaderMap, StatusCode, body::Incoming};
use tokio::time::{Instant, timeout, timeout_at};
use url::Url;

use crate::{Error, ErrorKind, Pool, Request, pool::Permit, request::Message, socket::Socket};

/// The right to send one request to one host.
pub struct Connection<'p> {
    pub(crate) pool: &'p Pool,
    pub(crate) permit: Permit,
}

/// Dropping it before its body has been read to the end closes the connection.
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
    deadline: Instant,
    socket: Socket,
    permit: Permit,
}

impl Connection<'_> {
    /// The request must be for the host that the connection was taken for.
    pub async fn send(mut self, request: Request<'_>) -> Result<Response, Error> {
        let (url, deadline) = (request.url, Instant::now() + self.pool.timeout);
        let exchange = timeout_at(deadline, self.exchange(url, request.into_message()?));
        let (socket, response) = exchange.await.map_err(|_| Error::timeout())??;
        let (head, body) = response.into_parts();
        Ok(Response { status: head.status, headers: head.headers, body, deadline, socket, permit: self.permit })
    }

    async fn exchange(
        &mut self,
        url: &Url,
        mut message: Message,
    ) -> Result<(Socket, hyper::Response<Incoming>), Error> {
        if let Some(mut socket) = self.permit.socket.take()
            && socket.is_ready()
        {
            socket.address(&mut message, url)?;
            match socket.send(message).await {
                Ok(response) => return Ok((socket, response)),
                Err(mut error) => match error.take_message() {
                    Some(unsent) => message = unsent,
                    None => return Err(Error::new(ErrorKind::Lost, error.into_error())),
                },
            }
        }
        // Boxed, since most requests need no new connection.
        let connected = timeout(self.pool.connect_timeout, Box::pin(Socket::connect(url, &self.pool.tls))).await;
        let mut socket = connected.map_err(|_| Error { kind: ErrorKind::Connect, ..Error::timeout() })??;
        socket.address(&mut message, url)?;
        let response = socket.send(message).await.map_err(|error| Error::new(ErrorKind::Lost, error.into_error()))?;
        Ok((socket, response))
    }
}

impl Response {
    /// The body, or its first `limit` bytes.
    pub async fn body(self, limit: usize) -> Result<Bytes, Error> {
        let Self { mut body, deadline, mut socket, mut permit, .. } = self;
        let mut bytes = BytesMut::new();
        let read = async {
            while bytes.len() <= limit
                && let Some(frame) = body.frame().await
            {
                bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
            }
            Ok::<_, hyper::Error>(())
        };
        let read = timeout_at(deadline, socket.run(read)).await.map_err(|_| Error::timeout())?;
        read.map_err(|error| Error::new(ErrorKind::Lost, error))?;
        permit.socket = (bytes.len() <= limit).then_some(socket);
        bytes.truncate(limit);
        Ok(bytes.freeze())
    }
}
