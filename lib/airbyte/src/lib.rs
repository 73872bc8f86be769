//! `opgate airbyte`: a source connector that needs no bus.

mod by_changes;
mod by_cursor;
mod by_id;
mod catalog;
mod change_cursor;
mod configured;
mod failure;
mod field_type;
mod input;
mod messages;
mod record;
mod schema;
mod settings;
mod stream;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use serde_json::{Value as Json, json};

pub use self::schema::Schema;
use self::{
    configured::{ConfiguredStream, Mode},
    failure::Failure,
    messages::{emit, trace_error, trace_status},
    settings::Database,
    stream::Stream,
};

#[derive(clap::Subcommand)]
pub enum Airbyte {
    /// Describe the connector's config.
    Spec,
    /// Try to connect and to read.
    Check {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// List the collections as streams, with their schemas.
    Discover {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Read the streams of a configured catalog.
    Read {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[arg(long, value_name = "FILE")]
        catalog: PathBuf,
        /// The last state message of each stream, as a JSON list.
        #[arg(long, value_name = "FILE")]
        state: Option<PathBuf>,
    },
}

impl Airbyte {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let outcome = match self {
            Self::Spec => {
                let spec: Json = serde_json::from_str(include_str!("spec.json"))?;
                emit(&json!({"type": "SPEC", "spec": spec}))
            }
            Self::Check { config } => check(&config).await,
            Self::Discover { config } => discover(&config).await,
            Self::Read { config, catalog, state } => read(&config, &catalog, state.as_deref()).await,
        };
        let Err(failure) = outcome else { return Ok(ExitCode::SUCCESS) };
        // If stdout is closed, the error still reaches stderr below.
        let _ = trace_error(&failure, None);
        eprintln!("error: {failure}");
        Ok(ExitCode::from(if matches!(failure, Failure::Input(_)) { 2 } else { 1 }))
    }
}

/// The protocol reports a failed connection as a status message, with exit status 0.
async fn check(config: &Path) -> Result<(), Failure> {
    let attempt = async { Database::open(config).await?.check().await };
    let status = match attempt.await {
        Ok(()) => json!({"status": "SUCCEEDED"}),
        Err(failure) => {
            trace_error(&failure, None)?;
            json!({"status": "FAILED", "message": failure.to_string()})
        }
    };
    emit(&json!({"type": "CONNECTION_STATUS", "connectionStatus": status}))
}

async fn discover(config: &Path) -> Result<(), Failure> {
    let streams = catalog::discover(&Database::open(config).await?).await?;
    emit(&json!({"type": "CATALOG", "catalog": {"streams": streams}}))
}

/// A stream that fails does not hold up the others.
async fn read(config: &Path, catalog: &Path, state: Option<&Path>) -> Result<(), Failure> {
    let streams = configured::streams(&input::read(catalog)?)?;
    let states = state.map(input::read).transpose()?.unwrap_or_default();
    let database = Database::open(config).await?;
    let collections = database.mongo.collections(&database.name).await?;
    let mut failed = Vec::new();
    for configured in &streams {
        let state = input::state_of(&states, configured)?;
        trace_status(configured, "STARTED")?;
        let outcome = match collections.iter().find(|collection| collection.name == configured.name) {
            Some(collection) => sync(Stream::new(&database, configured, collection.kind), configured, &state).await,
            None => Err(Failure::Setup(format!(
                "`{}` has no collection `{}` that this user may read; refresh the connection's schema",
                database.name, configured.name
            ))),
        };
        match outcome {
            Ok(()) => trace_status(configured, "COMPLETE")?,
            Err(failure) => {
                trace_error(&failure, Some(configured))?;
                trace_status(configured, "INCOMPLETE")?;
                failed.push((&configured.name, failure));
            }
        }
    }
    let count = failed.len();
    failed.into_iter().next().map_or(Ok(()), |(name, failure)| {
        Err(failure.within(&format!("{count} of {} streams failed, first `{name}`", streams.len())))
    })
}

async fn sync(mut stream: Stream<'_>, configured: &ConfiguredStream, state: &Json) -> Result<(), Failure> {
    match &configured.mode {
        Mode::FullRefresh => by_id::full_refresh(&mut stream, state).await,
        _ if !stream.is_collection() => Err(Failure::Setup(format!(
            "`{}` is a view or a time-series collection, which can be read only by full refresh",
            configured.name
        ))),
        Mode::Cursor(field) => by_cursor::read(&mut stream, field, state).await,
        // A collection can have its own `_ab_cdc_cursor` field. A stream that was read by that field still is.
        Mode::Changes if configured.names_cursor && state["cursor_field"] == configured::CURSOR => {
            by_cursor::read(&mut stream, configured::CURSOR, state).await
        }
        Mode::Changes => by_changes::read(&mut stream, state).await,
    }
}
