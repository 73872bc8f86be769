//! A source's `pipeline`, written as stages or as a script, as the stages for one stream or one collection.

use std::sync::Arc;

use bson::RawDocumentBuf;
use opgate_config::{Pipeline, Source};
use opgate_event::{Namespace, Value};
use opgate_script::Call;

use crate::{Error, ErrorKind, Result};

/// The stages that documents pass through when they are read again.
pub async fn read_stages(source: &Source, db: &str, collection: &str) -> Result<Vec<RawDocumentBuf>> {
    stages(source, (db, collection), false).await
}

pub(crate) async fn stages(
    source: &Source,
    (db, collection): (&str, &str),
    stream: bool,
) -> Result<Vec<RawDocumentBuf>> {
    let failed =
        |cause: String, fix: &str| Error::new(ErrorKind::Refused, format!("the source's `pipeline` {cause}"), fix);
    let script = match &source.pipeline {
        None => return Ok(Vec::new()),
        Some(Pipeline::Stages { stream: of_stream, read }) => {
            let stages = if stream { of_stream } else { read };
            return stages.iter().map(|stage| Ok(RawDocumentBuf::try_from(stage)?)).collect();
        }
        Some(Pipeline::Script(script)) => script,
    };
    let namespace = Namespace { source: source.name.clone(), db: db.to_owned(), collection: collection.to_owned() };
    let result = script.evaluate(vec![Call::pipeline(Arc::new(namespace), stream)], None).await.pop();
    let payload = result.transpose().map_err(|error| failed(format!("failed: {error}"), error.fix()))?;
    let list = payload.as_ref().map(|payload| payload.get()).filter(|list| list.is_array());
    let stages =
        list.and_then(|list| list.items().map(|stage| Value::as_document(stage).map(ToOwned::to_owned)).collect());
    stages.ok_or_else(|| failed("returned no array of stages".to_owned(), "return `[]` where there are none"))
}
