//! The reads that scripts and steps make of their source.

use std::sync::Arc;

use opgate_config::EnvString;
use opgate_event::Doc;
use opgate_script::{FindError, Finder, Found, Search};
use tokio::sync::Semaphore;

use crate::{
    ErrorKind, Result,
    client::{Pool, connect_pool},
};

/// Each route has its own finders, so this keeps a slow route from taking every connection of the pool.
const CONCURRENT_QUERIES: usize = 16;

struct Source {
    uri: String,
    queries: Semaphore,
}

/// Connects on first use. It reads at majority from the primary, which has every write that an event reports.
pub fn finder(uri: impl Into<String>) -> Arc<dyn Finder> {
    Arc::new(Source { uri: uri.into(), queries: Semaphore::new(CONCURRENT_QUERIES) })
}

/// The same for a URI from the config. Its variables need to be set only if something is read.
pub fn source_finder(uri: &EnvString) -> Arc<dyn Finder> {
    uri.resolve().map_or_else(|error| Arc::new(Unresolved(error.to_string())) as _, finder)
}

struct Unresolved(String);

impl Finder for Unresolved {
    fn aggregate(&self, _: Search) -> Found<'_> {
        Box::pin(async { Err(FindError::Outage(self.0.clone())) })
    }
}

impl Source {
    async fn find(&self, search: Search) -> Result<Vec<Doc>> {
        let _turn = self.queries.acquire().await;
        let mongo = connect_pool(&self.uri, Pool::Searches).await?;
        let collection = mongo.collection(&search.db, &search.collection).on_primary();
        collection.aggregate(&search.pipeline, 1000).await?.collect(search.max_bytes).await
    }
}

impl Finder for Source {
    fn aggregate(&self, search: Search) -> Found<'_> {
        Box::pin(async move {
            self.find(search).await.map_err(|error| match error.kind {
                ErrorKind::TooLarge => FindError::TooLarge,
                ErrorKind::Refused => FindError::Refused(error.cause),
                _ => FindError::Outage(error.to_string()),
            })
        })
    }
}
