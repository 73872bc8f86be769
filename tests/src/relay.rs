//! A TCP relay that can be cut, so that a server is unreachable for one client alone.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub struct Relay {
    pub address: String,
    open: watch::Sender<bool>,
}

impl Relay {
    /// `server` is `host:port`, or an `http` URL with no path.
    pub async fn before(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (server, (open, is_open)) = (server.trim_start_matches("http://").to_owned(), watch::channel(true));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (server, mut is_open) = (server.clone(), is_open.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = is_open.wait_for(|open| !open) => {}
                        _ = async { copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await } => {}
                    }
                });
            }
        });
        Self { address, open }
    }

    /// Closing it also ends the connections that it has.
    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }
}
