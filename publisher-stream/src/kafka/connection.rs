//! One connection to one broker, with one request at a time.

use std::{io, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::{
    messages::{self, ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader, api_versions_response::ApiVersion},
    protocol::{Decodable, Encodable, HeaderVersion, StrBytes},
};
use opgate_bus::{Failure, Fault};
use opgate_config::Kafka;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;

use super::sasl::Login;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Brokers close a connection that is idle for ten minutes. Load balancers drop one after as few as four, and do not say so.
const LONGEST_IDLE: Duration = Duration::from_secs(180);
const LARGEST_RESPONSE: usize = 64 << 20;

/// A request, with the versions of it that this client can fill in.
pub trait Api: Encodable + HeaderVersion {
    type Response: Decodable + HeaderVersion;
    const KEY: ApiKey;
    /// The oldest, the one that is used if the broker has it, and the newest.
    const USABLE: [i16; 3];
}

macro_rules! apis {
    ($($key:ident: $request:ident => $response:ident, $versions:expr;)*) => {
        $(impl Api for messages::$request {
            type Response = messages::$response;
            const KEY: ApiKey = ApiKey::$key;
            const USABLE: [i16; 3] = $versions;
        })*
    };
}

apis! {
    ApiVersions: ApiVersionsRequest => ApiVersionsResponse, [0, 0, 0];
    SaslHandshake: SaslHandshakeRequest => SaslHandshakeResponse, [1, 1, 1];
    SaslAuthenticate: SaslAuthenticateRequest => SaslAuthenticateResponse, [0, 1, 2];
    Metadata: MetadataRequest => MetadataResponse, [4, 8, 12];
    InitProducerId: InitProducerIdRequest => InitProducerIdResponse, [0, 1, 4];
    Produce: ProduceRequest => ProduceResponse, [3, 8, 12];
}

#[derive(Clone)]
pub struct Address {
    pub host: String,
    pub port: u16,
    /// For messages, which do not show the value of a variable.
    pub shown: String,
    /// What to check if it cannot be reached.
    pub fix: &'static str,
}

/// What all of a sink's connections share.
pub struct Settings {
    tls: Option<TlsConnector>,
    login: Option<Login>,
    pub timeout: Duration,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

/// It must be dropped after any error, since a late response would be taken for the next one.
pub struct Connection {
    socket: Box<dyn Socket>,
    address: Address,
    versions: Vec<ApiVersion>,
    correlation_id: i32,
    timeout: Duration,
    /// Shortly before the broker ends the login's session.
    expires: Option<Instant>,
    /// When the broker last answered, or will read again if a quota holds this client back.
    ready_at: Instant,
}

impl Settings {
    pub fn new(options: &Kafka) -> Result<Self, Fault> {
        let tls = options.tls.as_ref().map(crate::tls_config).transpose()?;
        let login = options.sasl.as_ref().map(Login::resolve).transpose()?;
        Ok(Self { tls: tls.map(|config| Arc::new(config).into()), login, timeout: options.timeout })
    }
}

impl Connection {
    pub async fn open(address: &Address, settings: &Settings) -> Result<Self, Failure> {
        let socket =
            within(settings.timeout.min(CONNECT_TIMEOUT), connect(address, settings)).await.map_err(|error| {
                let fix = match error.kind() {
                    io::ErrorKind::InvalidData => {
                        "check `tls`: the broker's certificate must name its host, and be trusted"
                    }
                    io::ErrorKind::UnexpectedEof => "check that this port uses TLS, or remove `tls`",
                    _ => address.fix,
                };
                Fault::new(format!("cannot connect to Kafka at {}: {error}", address.shown)).fix(fix)
            })?;
        let mut connection = Self {
            socket,
            address: address.clone(),
            versions: Vec::new(),
            correlation_id: 0,
            timeout: settings.timeout.min(CONNECT_TIMEOUT),
            expires: None,
            ready_at: Instant::now(),
        };
        connection.versions = connection.call_as(&ApiVersionsRequest::default(), 0).await?.api_keys;
        if let Some(login) = &settings.login {
            let lifetime = login.authenticate(&mut connection).await?;
            connection.expires = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime / 5 * 4));
        }
        connection.timeout = settings.timeout;
        Ok(connection)
    }

    pub fn is_usable(&self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires) && self.ready_at.elapsed() < LONGEST_IDLE
    }

    /// Over a quota, a broker answers at once and then reads nothing for this long. That is not part of `timeout`.
    pub fn throttle(&mut self, ms: i32) {
        self.ready_at += Duration::from_millis(ms.try_into().unwrap_or(0));
    }

    pub async fn call<R: Api>(&mut self, request: &R) -> Result<R::Response, Failure> {
        let [oldest, preferred, newest] = R::USABLE;
        let offered = self.versions.iter().find(|api| api.api_key == R::KEY as i16);
        let version = offered.map(|api| preferred.min(api.max_version).max(api.min_version));
        let Some(version) = version.filter(|version| (oldest..=newest).contains(version)) else {
            let cause = format!("Kafka at {} has no version of {:?} that Opgate has", self.address.shown, R::KEY);
            return Err(Failure::Denied(Fault::new(cause).fix("use Kafka 1.0 or later, with idempotent producers")));
        };
        self.call_as(request, version).await
    }

    async fn call_as<R: Api>(&mut self, request: &R, version: i16) -> Result<R::Response, Failure> {
        let limit = self.timeout + self.ready_at.saturating_duration_since(Instant::now());
        let response = within(limit, self.exchange(request, version)).await;
        self.ready_at = Instant::now();
        response.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::TimedOut => "check that the broker is up, or raise `timeout`",
                _ => "check that the broker is up, and that `tls` and `sasl` are as its listener requires",
            };
            Fault::new(format!("the request {:?} to Kafka at {} failed: {error}", R::KEY, self.address.shown))
                .fix(fix)
                .into()
        })
    }

    async fn exchange<R: Api>(&mut self, request: &R, version: i16) -> io::Result<R::Response> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY as i16)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(StrBytes::from_static_str("opgate")));
        let mut frame = BytesMut::with_capacity(64 + request.compute_size(version).map_err(io::Error::other)?);
        frame.put_u32(0);
        header.encode(&mut frame, R::header_version(version)).map_err(io::Error::other)?;
        request.encode(&mut frame, version).map_err(io::Error::other)?;
        let length = (frame.len() - 4) as u32;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.socket.write_all(&frame).await?;
        self.socket.flush().await?;

        let foreign = || io::Error::other("the answer is not in Kafka's protocol");
        let length = self.socket.read_u32().await? as usize;
        if !(4..=LARGEST_RESPONSE).contains(&length) {
            return Err(foreign());
        }
        let mut response = vec![0; length];
        self.socket.read_exact(&mut response).await?;
        if response[..4] != self.correlation_id.to_be_bytes() {
            return Err(foreign());
        }
        let mut response = Bytes::from(response);
        ResponseHeader::decode(&mut response, R::Response::header_version(version)).map_err(io::Error::other)?;
        R::Response::decode(&mut response, version).map_err(io::Error::other)
    }
}

async fn connect(address: &Address, settings: &Settings) -> io::Result<Box<dyn Socket>> {
    let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = &settings.tls else { return Ok(Box::new(socket)) };
    let name = rustls::pki_types::ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
    Ok(Box::new(tls.connect(name, socket).await?))
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}")));
    timeout(limit, work).await.unwrap_or_else(late)
}
