//! The driver's errors as a cause and a fix, with no credentials and no document contents.

use std::time::Duration;

use mongodb::error::{CommandError, ErrorKind as Driver, WriteFailure};

use crate::hosted;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
    pub fix: String,
    /// MongoDB's error code, if it gave one.
    pub code: Option<i32>,
    detail: Option<Detail>,
}

/// What a check of a connection found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// False for a warning: the source would run, though not as well as it could.
    pub is_error: bool,
    pub cause: String,
    pub fix: String,
}

/// The error of a missed deadline.
#[derive(Debug)]
pub(crate) struct NoAnswer(pub(crate) Duration);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Detail {
    NoAnswer,
    HistoryReplaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No server, an election, a lost cursor: the same request may work later.
    Unavailable,
    /// Wrong credentials or a missing privilege.
    Denied,
    /// The URI, the deployment or a reply is not one that Opgate can work with.
    Unsupported,
    /// The oplog no longer reaches back to the position, or the deployment was restored or rebuilt.
    HistoryLost,
    /// A result is over its size limit.
    TooLarge,
    /// MongoDB will not run this request.
    Refused,
}

pub(crate) const UNAUTHORIZED: i32 = 13;
pub(crate) const TIME_LIMIT_REACHED: i32 = 50;

/// Codes of elections, shutdowns, stale routing, time-outs and lost cursors.
const PASSING: [i32; 28] = [
    6, 7, 43, 63, 70, 89, 91, 133, 134, 136, 150, 175, 189, 202, 234, 237, 249, 262, 279, 462, 9001, 10107, 11600,
    11601, 11602, 13388, 13435, 13436,
];

/// Codes for a cluster time that the deployment did not sign, as after it was rebuilt.
pub(crate) const FOREIGN_CLUSTER_TIME: [i32; 2] = [204, 211];

const WAIT: &str = "it is tried again; if this lasts, check the health of the deployment";

impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), fix: fix.into(), code: None, detail: None }
    }

    /// Whether the deployment or its set-up is at fault, rather than the request.
    pub fn is_outage(&self) -> bool {
        !matches!(self.kind, ErrorKind::Refused | ErrorKind::TooLarge)
    }

    /// Whether a request missed its deadline.
    pub fn is_no_answer(&self) -> bool {
        self.detail == Some(Detail::NoAnswer)
    }

    /// Whether history is lost because the deployment was restored or rebuilt.
    pub fn is_history_replaced(&self) -> bool {
        self.detail == Some(Detail::HistoryReplaced)
    }

    /// Names the privilege that a denied request needed.
    pub(crate) fn needing(mut self, privilege: &str) -> Self {
        if self.code == Some(UNAUTHORIZED) {
            self.fix = format!("give the URI a user that has {privilege}");
        }
        self
    }

    pub(crate) fn standalone() -> Self {
        Self::new(
            ErrorKind::Unsupported,
            "MongoDB is a standalone server, which keeps no record of its changes",
            "make it a replica set (one member is enough): start mongod with `--replSet rs0`, then run `rs.initiate()`",
        )
    }

    pub(crate) fn history_lost() -> Self {
        Self::new(
            ErrorKind::HistoryLost,
            "history lost: MongoDB's oplog no longer reaches back to the position to read from",
            "start from a later time, and enlarge the oplog with `replSetResizeOplog`",
        )
    }

    pub(crate) fn ended() -> Self {
        Self::new(ErrorKind::Unavailable, "the stream of changes has ended", "open it again")
    }

    pub fn history_replaced() -> Self {
        let cause = "history lost: MongoDB was restored or rebuilt, and no longer has what was read from it";
        let error = Self::new(ErrorKind::HistoryLost, cause, "start from now, and read the documents again");
        Self { detail: Some(Detail::HistoryReplaced), ..error }
    }

    fn no_answer(NoAnswer(waited): &NoAnswer) -> Self {
        let cause = format!("MongoDB did not answer for {} s, so the connection was closed", waited.as_secs());
        let fix = "it is tried again on a new connection; if this repeats, check the server's load, and any NAT or \
                   firewall on the way to it";
        Self { detail: Some(Detail::NoAnswer), ..Self::new(ErrorKind::Unavailable, cause, fix) }
    }

    pub(crate) fn malformed(what: &str) -> Self {
        let cause = format!("MongoDB sent {what} that Opgate cannot read");
        Self::new(ErrorKind::Unsupported, cause, "check that the server is MongoDB 5.0 or later")
    }

    fn from_command(error: &CommandError) -> Self {
        let CommandError { code, code_name, message, .. } = error;
        let code = &hosted::usual_code(*code, message);
        if let Some(known) = hosted::describe(*code, message) {
            return Self { code: Some(*code), ..known };
        }
        let name = format!("error {code} {code_name}");
        let name = name.trim_end();
        let mut known = match code {
            // The rest of the message repeats the command, with its values.
            &UNAUTHORIZED => Self::new(
                ErrorKind::Denied,
                format!("MongoDB denied access: {}", message.split(" to execute command").next().unwrap_or(name)),
                "give the URI a user that has the role `read` on the database, or `readWrite` on the state database",
            ),
            18 => Self::not_authenticated(""),
            &TIME_LIMIT_REACHED => Self::new(
                ErrorKind::Unavailable,
                "a query ran for longer than its `maxTimeMS`",
                "it is tried again with twice the time; index the fields that it reads, or simplify it",
            ),
            286 => Self::history_lost(),
            40573 => Self::standalone(),
            10334 => {
                Self::new(ErrorKind::TooLarge, "a result is over MongoDB's limit of 16 MB", "ask for fewer fields")
            }
            code if PASSING.contains(code) || FOREIGN_CLUSTER_TIME.contains(code) => {
                Self::new(ErrorKind::Unavailable, format!("MongoDB interrupted the request ({name})"), WAIT)
            }
            // A run-time error, unlike a parse error, may quote a document.
            _ if *code == 11000 || message.contains("caused by") => {
                Self::new(ErrorKind::Refused, format!("MongoDB failed on a document ({name})"), "see MongoDB's log")
            }
            _ => Self::new(
                ErrorKind::Refused,
                format!("MongoDB refused the request ({name}): {message:.300}"),
                "correct the query or the pipeline",
            ),
        };
        known.code = Some(*code);
        known
    }

    /// The driver's `message` begins with the mechanism. It is not quoted, since a server's part of it may hold a token.
    fn not_authenticated(message: &str) -> Self {
        const REFUSED: &str = "MongoDB refused the credentials";
        let (cause, fix) = match message.split(' ').next().unwrap_or_default() {
            "MONGODB-AWS" if message.contains("failed to get creds") => (
                "cannot get AWS credentials for MONGODB-AWS",
                "give this service a role, a profile, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ),
            _ if message.contains("not enabled") || message.contains("Unsupported mechanism") => (
                "the server does not offer this authentication mechanism",
                "check `authMechanism` in the URI; MONGODB-AWS, MONGODB-OIDC and PLAIN need a server that is set up \
                 for them, and MongoDB's Community edition has none of them",
            ),
            "MONGODB-AWS" => {
                (REFUSED, "check the AWS keys, and that `$external` has a user for their IAM user or role")
            }
            "MONGODB-X509" => (REFUSED, "check that `$external` has a user named after the certificate's subject"),
            "MONGODB-OIDC" => (REFUSED, "check the token's issuer, audience and expiry against the server's settings"),
            _ => (REFUSED, "check the user, the password and `authSource` in the URI"),
        };
        Self::new(ErrorKind::Denied, cause, fix)
    }

    /// `topology` is the driver's description of every server that it knows.
    fn unreachable(topology: &str) -> Self {
        let servers: Vec<String> = topology.split("{ Address: ").skip(1).map(describe_server).collect();
        let fix = if topology.contains("stale due to electionId") {
            "it is tried again; the primary is from an earlier election than one before it, as after a restore"
        } else if topology.contains("not valid for name") {
            "connect by a name that its certificate holds; `tlsAllowInvalidHostnames` has no effect in Opgate"
        } else if topology.contains("CaUsedAsEndEntity") {
            "its certificate is marked `CA:TRUE`, which the driver refuses; give the server one with `CA:FALSE`"
        } else if topology.contains("certificate") {
            "if its certificate comes from a private authority, add `tlsCAFile=/path/to/ca.pem` to the URI; the \
             certificate must name the host"
        } else if servers.is_empty() {
            "check `replicaSet` in the URI against the server's own name for its set"
        } else if topology.contains("Type: RsPrimary") {
            "check `readPreference` and its tags in the URI, which no running member fits"
        } else if topology.contains("RsGhost") {
            "initiate the replica set with `rs.initiate()`"
        } else {
            "check that it is running, and the URI's hosts and `tls`; if the members know each other by names that \
             do not resolve from here, add `directConnection=true`"
        };
        let cause = match servers.as_slice() {
            [] => "no server of the URI belongs to its replica set".to_owned(),
            servers => format!("cannot reach MongoDB at {}", servers.join(", ")),
        };
        Self::new(ErrorKind::Unavailable, cause, fix)
    }
}

fn describe_server(description: &str) -> String {
    let (address, rest) = description.split_once(", Type: ").unwrap_or((description, ""));
    let state = match rest.split_once("Error: Kind: ") {
        Some((_, error)) => error.split(", labels").next().unwrap_or(error).trim_start_matches("I/O error: "),
        None if rest.starts_with("Unknown") => "no answer",
        None if rest.starts_with("RsPrimary") => "the primary",
        None => "not a primary",
    };
    format!("{address} ({state})")
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        use ErrorKind::{Refused, Unavailable, Unsupported};
        if let Some(missed) = error.get_custom() {
            return Self::no_answer(missed);
        }
        // The callback for OIDC tokens passes its errors through the driver.
        if let Some(own) = error.get_custom::<Self>() {
            return own.clone();
        }
        match &*error.kind {
            Driver::Command(command) => {
                let mut known = Self::from_command(command);
                if error.contains_label("ResumableChangeStreamError") || error.contains_label("RetryableWriteError") {
                    (known.kind, known.fix) = (Unavailable, WAIT.to_owned());
                }
                known
            }
            Driver::Authentication { message, .. } => Self::not_authenticated(message),
            Driver::ServerSelection { message, .. } => Self::unreachable(message),
            Driver::DnsResolve { message, .. } => {
                Self::new(Unavailable, format!("cannot resolve MongoDB's host: {message}"), "check the URI's host")
            }
            Driver::InvalidTlsConfig { message, .. } => Self::new(
                Unsupported,
                message.clone(),
                "check `tlsCAFile` and `tlsCertificateKeyFile` in the URI; give `tlsCertificateKeyFilePassword` if, and \
                 only if, the key is encrypted, which must be as PKCS #8",
            ),
            Driver::IncompatibleServer { message, .. } => {
                Self::new(Unsupported, message.clone(), "use MongoDB 5.0 or later")
            }
            Driver::Io(io) => Self::new(Unavailable, format!("the connection to MongoDB failed: {io}"), WAIT),
            Driver::Write(WriteFailure::WriteError(write)) => Self {
                code: Some(write.code),
                ..Self::new(Refused, format!("MongoDB refused a write (error {})", write.code), "see MongoDB's log")
            },
            Driver::InvalidArgument { .. } => {
                Self::new(Refused, "the request is too large or malformed", "make the query smaller")
            }
            Driver::Bson(_) | Driver::BsonDeserialization(_) | Driver::InvalidResponse { .. } => {
                Self::malformed("a reply")
            }
            _ => Self::new(Unavailable, "MongoDB did not complete the request", WAIT),
        }
    }
}

impl From<bson::error::Error> for Error {
    fn from(_: bson::error::Error) -> Self {
        Self::malformed("a document")
    }
}

impl From<Error> for opgate_fault::Fault {
    fn from(error: Error) -> Self {
        let fault = Self::new(error.cause).fix(error.fix);
        if error.kind == ErrorKind::HistoryLost { fault.history_lost() } else { fault }
    }
}
