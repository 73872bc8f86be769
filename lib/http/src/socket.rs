//! One open connection, to a host or to the proxy that `HTTP_PROXY`, `HTTPS_PROXY` or `ALL_PROXY` names for it.
//!
//! It has no task of its own. The request's task does its I/O, which saves two switches between tasks for each request.

use std::{
    error,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Uri,
    body::Incoming,
    client::conn::{TrySendError, http1},
    header::PROXY_AUTHORIZATION,
};
use hyper_rustls::HttpsConnector;
use hyper_util::client::{
    legacy::connect::{HttpConnector, proxy::Tunnel},
    proxy::matcher::Intercept,
};
use rustls::ClientConfig;
use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep_until},
};
use tower_service::Service;
use url::{Position, Url};

use crate::{
    Error, ErrorKind,
    outflow::Outflow,
    proxy::Proxy,
    request::{Message, absolute},
};

const KEEPALIVE: Duration = Duration::from_secs(15);

type BoxError = Box<dyn error::Error + Send + Sync>;

trait Io: hyper::rt::Read + hyper::rt::Write + Send + Unpin {}

impl<T: hyper::rt::Read + hyper::rt::Write + Send + Unpin> Io for T {}

pub struct Socket {
    sender: http1::SendRequest<Full<Bytes>>,
    io: Driver,
    has_unsent: Arc<AtomicBool>,
    /// The proxy, if it is sent the requests themselves. That is so for `http`; `https` goes through a tunnel.
    proxy: Option<Box<Intercept>>,
}

type Sent = Result<hyper::Response<Incoming>, TrySendError<Message>>;

type Http1 = http1::Connection<Outflow<Box<dyn Io>>, Full<Bytes>>;

struct Driver {
    /// None once the connection has closed.
    connection: Option<Box<Http1>>,
    /// Ends at the deadline of the current request. Resetting a timer costs less than making one for each request.
    timer: Pin<Box<Sleep>>,
}

impl Socket {
    pub async fn connect(url: &Url, tls: &Arc<ClientConfig>) -> Result<Self, Error> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        let (direct, origin) = (HttpsConnector::from((tcp, tls.clone())), absolute(url, Position::AfterPort)?);
        let failed = |error: BoxError| Error::new(ErrorKind::Connect, error);
        let (io, proxy) = match Proxy::of(&origin)? {
            None => (dial(direct, origin).await.map_err(failed)?, None),
            Some(proxy) if url.scheme() == "http" => {
                let io = dial(direct, proxy.intercept.uri().clone()).await;
                (io.map_err(|error| proxy.blame(failed(error)))?, Some(proxy.intercept.into()))
            }
            Some(proxy) => {
                let tunnel = Tunnel::new(proxy.intercept.uri().clone(), direct);
                let tunnel = proxy.intercept.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                let io = dial(HttpsConnector::from((tunnel, tls.clone())), origin).await;
                // The type of a tunnel's errors is private. Any other error is from the endpoint's handshake.
                let failed = |error: BoxError| {
                    if error.to_string().starts_with("tunnel error") {
                        proxy.blame(failed(error))
                    } else {
                        failed(error)
                    }
                };
                (io.map_err(failed)?, None)
            }
        };
        let has_unsent = Arc::new(AtomicBool::new(false));
        let io = Outflow { io, has_unsent: has_unsent.clone() };
        let (sender, io) = http1::handshake(io).await.map_err(|error| Error::new(ErrorKind::Connect, error))?;
        let io = Driver { connection: Some(Box::new(io)), timer: Box::pin(sleep_until(Instant::now())) };
        Ok(Self { sender, io, has_unsent, proxy })
    }

    /// False if the server has closed it, or answered the last request before all of that was sent.
    pub fn is_ready(&mut self) -> bool {
        // Unconstrained, because a task that has exhausted Tokio's cooperative budget would not notice a closed socket.
        let poll = unconstrained(poll_fn(|context| {
            self.io.poll(context);
            Poll::Ready(())
        }));
        _ = pin!(poll).poll(&mut Context::from_waker(Waker::noop()));
        self.sender.is_ready()
    }

    /// Addresses the message to the proxy, if there is one.
    pub fn address(&self, message: &mut Message, url: &Url) -> Result<(), Error> {
        if let Some(proxy) = &self.proxy {
            *message.uri_mut() = absolute(url, Position::AfterQuery)?;
            if let Some(credentials) = proxy.basic_auth() {
                message.headers_mut().entry(PROXY_AUTHORIZATION).or_insert(credentials.clone());
            }
        }
        Ok(())
    }

    /// None if there is no answer by the deadline. An error holds the message if none of it was sent.
    pub async fn send(&mut self, message: Message, deadline: Instant) -> Option<Sent> {
        self.io.timer.as_mut().reset(deadline);
        self.io.run(pin!(self.sender.try_send_request(message))).await
    }

    /// Sends what is left of a request that was answered early, or stops when the connection closes. False if the
    /// request's deadline comes first.
    pub async fn send_rest(&mut self) -> bool {
        let Self { io, has_unsent, .. } = self;
        let is_sent = || !has_unsent.load(Ordering::Relaxed);
        is_sent()
            || poll_fn(|context| {
                io.poll(context);
                if is_sent() || io.connection.is_none() {
                    return Poll::Ready(true);
                }
                io.poll_deadline(context).map(|()| false)
            })
            .await
    }

    /// Does the connection's I/O until `work` ends. None if the request's deadline comes first.
    pub fn run<F: Future>(&mut self, work: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
        self.io.run(work)
    }
}

impl Driver {
    fn run<F: Future>(&mut self, mut work: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |context| {
            self.poll(context);
            match work.as_mut().poll(context) {
                Poll::Ready(output) => Poll::Ready(Some(output)),
                Poll::Pending => self.poll_deadline(context).map(|()| None),
            }
        })
    }

    /// An error goes to the request or the body that is waiting.
    fn poll(&mut self, context: &mut Context<'_>) {
        self.connection.take_if(|io| Pin::new(&mut **io).poll(context).is_ready());
    }

    /// Unconstrained, because a server that never stops sending could exhaust Tokio's cooperative budget in every poll.
    fn poll_deadline(&mut self, context: &mut Context<'_>) -> Poll<()> {
        pin!(unconstrained(self.timer.as_mut())).poll(context)
    }
}

async fn dial<C>(mut connector: C, uri: Uri) -> Result<Box<dyn Io>, BoxError>
where
    C: Service<Uri, Response: Io + 'static, Error = BoxError>,
{
    poll_fn(|context| connector.poll_ready(context)).await?;
    Ok(Box::new(connector.call(uri).await?))
}
