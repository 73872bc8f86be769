//! Serves TLS on a service's port. A connection without TLS gets other routes, so that a probe needs no certificate.

use std::{io, net::SocketAddr, time::Duration};

use axum::{Router, serve::Listener};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: usize = 64;
/// The first byte of a TLS handshake, with which no HTTP request begins.
const HANDSHAKE_RECORD: u8 = 0x16;

pub async fn serve(mut listener: TcpListener, tls: TlsAcceptor, secure: Router, plain: Router) -> io::Result<()> {
    let address = listener.local_addr()?;
    let ((to_secure, encrypted), (to_plain, unencrypted)) = (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
    let dispatcher = Dispatcher { tls, to_secure, to_plain };
    let accept = async {
        // Each handshake has its own task, so that a slow client delays no other.
        let mut handshakes = JoinSet::new();
        loop {
            let (socket, peer) = Listener::accept(&mut listener).await;
            while handshakes.try_join_next().is_some() {}
            handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, dispatcher.clone().dispatch(socket, peer)));
        }
    };
    tokio::select! {
        ended = axum::serve(Connections { address, receiver: encrypted }, secure) => ended,
        ended = axum::serve(Connections { address, receiver: unencrypted }, plain) => ended,
        never = accept => never,
    }
}

#[derive(Clone)]
struct Dispatcher {
    tls: TlsAcceptor,
    to_secure: mpsc::Sender<(TlsStream<TcpStream>, SocketAddr)>,
    to_plain: mpsc::Sender<(TcpStream, SocketAddr)>,
}

impl Dispatcher {
    async fn dispatch(self, socket: TcpStream, peer: SocketAddr) {
        drop(socket.set_nodelay(true));
        let mut first = [0];
        match socket.peek(&mut first).await {
            Ok(0) | Err(_) => {}
            Ok(_) if first[0] != HANDSHAKE_RECORD => drop(self.to_plain.send((socket, peer)).await),
            Ok(_) => match self.tls.accept(socket).await {
                Ok(stream) => drop(self.to_secure.send((stream, peer)).await),
                Err(error) => tracing::debug!("the TLS handshake with {peer} failed: {error}"),
            },
        }
    }
}

/// The connections of one kind, as axum takes them.
struct Connections<T> {
    address: SocketAddr,
    receiver: mpsc::Receiver<(T, SocketAddr)>,
}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Listener for Connections<T> {
    type Io = T;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (T, SocketAddr) {
        match self.receiver.recv().await {
            Some(connection) => connection,
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}
