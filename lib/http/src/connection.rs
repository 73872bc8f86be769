//! One request and its answer, within the pool's timeouts.

use std::pin::pin;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, StatusCode,
    body::{Body, Incoming},
};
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
    socket: Socket,
    permit: Permit,
}

type Answered = (Socket, hyper::Response<Incoming>);

impl Connection<'_> {
    /// The request must be for the host that the connection was taken for.
    pub async fn send(mut self, request: Request<'_>) -> Result<Response, Error> {
        let (url, deadline) = (request.url, Instant::now() + self.pool.timeout);
        let (socket, response) = self.exchange(url, request.into_message()?, deadline).await?;
        let (head, body) = response.into_parts();
        Ok(Response { status: head.status, headers: head.headers, body, socket, permit: self.permit })
    }

    async fn exchange(&mut self, url: &Url, mut message: Message, deadline: Instant) -> Result<Answered, Error> {
        if let Some(mut socket) = self.permit.socket.take()
            && socket.is_ready()
        {
            socket.address(&mut message, url)?;
            match socket.send(message, deadline).await.ok_or_else(Error::timeout)? {
                Ok(response) => return Ok((socket, response)),
                Err(mut error) => match error.take_message() {
                    Some(unsent) => message = unsent,
                    None => return Err(Error::new(ErrorKind::Lost, error.into_error())),
                },
            }
        }
        // Boxed, since most requests need no new connection.
        Box::pin(self.connect_and_send(url, message, deadline)).await
    }

    async fn connect_and_send(
        &mut self,
        url: &Url,
        mut message: Message,
        deadline: Instant,
    ) -> Result<Answered, Error> {
        let connect = timeout(self.pool.connect_timeout, Socket::connect(url, &self.pool.tls));
        let connected = timeout_at(deadline, connect).await.map_err(|_| Error::timeout())?;
        let mut socket = connected.map_err(|_| Error { kind: ErrorKind::Connect, ..Error::timeout() })??;
        socket.address(&mut message, url)?;
        let sent = socket.send(message, deadline).await.ok_or_else(Error::timeout)?;
        Ok((socket, sent.map_err(|error| Error::new(ErrorKind::Lost, error.into_error()))?))
    }
}

impl Response {
    /// The body, or its first `limit` bytes. After a success, it also sends what is left of the request.
    pub async fn body(self, limit: usize) -> Result<Bytes, Error> {
        let Self { status, mut body, mut socket, mut permit, .. } = self;
        let mut bytes = BytesMut::new();
        if !body.is_end_stream() {
            let read = async {
                while bytes.len() <= limit
                    && let Some(frame) = body.frame().await
                {
                    bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
                }
                Ok::<_, hyper::Error>(())
            };
            let read = socket.run(pin!(read)).await.ok_or_else(Error::timeout)?;
            read.map_err(|error| Error::new(ErrorKind::Lost, error))?;
        }
        // A server may accept a request first and read it afterwards, and nothing drives an idle connection.
        let is_sent = !status.is_success() || socket.send_rest().await;
        permit.socket = (is_sent && bytes.len() <= limit).then_some(socket);
        bytes.truncate(limit);
        Ok(bytes.freeze())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hyper::Method;
    use opgate_config::Tls;
    use tokio::{
        io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy, sink},
        net::TcpListener,
    };

    use super::*;

    /// More than the kernel buffers for a connection.
    const BODY_BYTES: usize = 32 << 20;

    #[tokio::test]
    async fn a_server_that_accepts_a_request_before_reading_it_gets_the_whole_body() {
        for connection in ["keep-alive", "close"] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = Url::parse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
            let receive = async {
                let (mut client, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
                while client.read_line(&mut head).await.unwrap() > 2 {}
                let answer = format!("HTTP/1.1 202 Accepted\r\nconnection: {connection}\r\ncontent-length: 0\r\n\r\n");
                client.write_all(answer.as_bytes()).await.unwrap();
                copy(&mut client.take(BODY_BYTES as u64), &mut sink()).await.unwrap()
            };
            // The pool closes its connection at the end, so the server never waits for more.
            let send = async {
                let pool = Pool::open(&Tls::default(), Duration::from_secs(60), Duration::from_secs(60)).unwrap();
                let request = Request { body: vec![b'x'; BODY_BYTES].into(), ..Request::new(Method::POST, &url) };
                let response = pool.connection(&url).await.unwrap().send(request).await.unwrap();
                assert_eq!(response.status, StatusCode::ACCEPTED);
                response.body(0).await.unwrap();
            };
            let (received, ()) = tokio::join!(receive, send);
            assert_eq!(received, BODY_BYTES as u64, "{connection}");
        }
    }
}
