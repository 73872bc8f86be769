//! Checks what a find helper asks for, and makes it a [`SearchRequest`].

use bson::{Bson, Document};
use opgate_event::Payload;

use super::hex;
use crate::wire::SearchRequest;

/// `request` is `{stages, options}`. The error is what the helper throws.
pub fn parse(request: &Payload, namespace: &str, max_bytes: usize) -> Result<SearchRequest, String> {
    let (db, collection) = namespace.split_once('.').unwrap_or((namespace, ""));
    let request = request.value().as_document().and_then(|request| Document::try_from(request).ok());
    let mut request = request.ok_or("the query holds text that is not valid UTF-8")?;
    let option = |name: &str, default: &str| match request.get_document("options").ok().and_then(|all| all.get(name)) {
        Some(Bson::String(value)) if !value.is_empty() => Ok(value.clone()),
        None if !default.is_empty() => Ok(default.to_owned()),
        _ => Err(format!("the helper's options need a `{name}`, as a string")),
    };
    let (db, collection) = (option("database", db)?, option("collection", collection)?);
    let stages = request.get_array_mut("stages").map_err(|_| "`pipe` takes an array of stages")?;
    let pipeline = stages.iter_mut().map(|stage| {
        let stage = stage.as_document_mut().ok_or("each stage must be an object")?;
        if stage.contains_key("$out") || stage.contains_key("$merge") {
            return Err("`pipe` only reads: remove `$out` and `$merge`".to_owned());
        }
        hex::widen_stage(stage);
        stage.to_vec().map_err(|_| "the query cannot be written as BSON".to_owned())
    });
    Ok(SearchRequest { db, collection, pipeline: pipeline.collect::<Result<_, _>>()?, max_bytes: max_bytes as u64 })
}
