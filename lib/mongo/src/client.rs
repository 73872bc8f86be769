//! Connections: one pool for each URI, shared by everything in the process.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex, PoisonError},
    time::Duration,
};

use bson::RawDocumentBuf;
use mongodb::{Client, error::ErrorKind as Driver, options::ClientOptions};
use tokio::runtime;

use crate::{Error, ErrorKind, Result};

/// A deployment. Cloning it shares its connections.
#[derive(Clone)]
pub struct Mongo {
    client: Client,
}

/// Resolves `mongodb+srv://` names, but opens no connection: an unreachable server fails the first request.
pub async fn connect(uri: &str) -> Result<Mongo> {
    // A client's monitors end with the runtime that made it.
    static CLIENTS: LazyLock<Mutex<HashMap<(runtime::Id, String), Mongo>>> = LazyLock::new(Mutex::default);
    let clients = || CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (runtime::Handle::current().id(), uri.to_owned());
    if let Some(mongo) = clients().get(&key) {
        return Ok(mongo.clone());
    }
    let mut options = ClientOptions::parse(uri.trim()).await.map_err(bad_uri)?;
    options.app_name.get_or_insert_with(|| "opgate".to_owned());
    // Callers report an outage and try again, which tells more than the driver's 30 s of silence.
    options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
    options.max_pool_size.get_or_insert(64);
    let mongo = Mongo { client: Client::with_options(options).map_err(bad_uri)? };
    Ok(clients().entry(key).or_insert(mongo).clone())
}

/// The driver's own message may quote part of a password that it took for a port or an option.
fn bad_uri(error: mongodb::error::Error) -> Error {
    match &*error.kind {
        Driver::InvalidArgument { .. } => Error::new(
            ErrorKind::Unsupported,
            "the MongoDB URI is malformed, or has an unknown option",
            "write it as mongodb://user:password@host:27017/?option=value, with `:/?#[]@%` in the password \
             percent-encoded",
        ),
        Driver::Io(io) => Error::new(
            ErrorKind::Unsupported,
            format!("cannot read a file that the MongoDB URI names: {io}"),
            "check `tlsCAFile` and `tlsCertificateKeyFile` in the URI",
        ),
        _ => error.into(),
    }
}

impl Mongo {
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Runs a command on the primary.
    pub async fn command(&self, db: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        Ok(self.client.database(db).run_raw_command(command).as_raw().await?)
    }

    /// Runs a command that only reads, on the kind of server that the URI prefers.
    pub(crate) async fn ask(&self, db: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let database = self.client.database(db);
        let mut action = database.run_raw_command(command);
        if let Some(preference) = self.client.selection_criteria() {
            action = action.selection_criteria(preference.clone());
        }
        Ok(action.as_raw().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_malformed_uri_is_not_quoted() {
        for uri in ["mongodb://me:hunter2/x@localhost", "mongodb://me:hunter2?x@localhost", "hunter2"] {
            let error = connect(uri).await.err().expect(uri);
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }
}
