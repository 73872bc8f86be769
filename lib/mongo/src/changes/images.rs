//! Whether a stream with `documents: lookup` asks MongoDB for post-images.
//!
//! Asking makes an update about three times as costly for MongoDB, even on a collection that keeps no images. So a
//! stream asks only once some watched collection keeps them. It learns that from the catalog when it opens, and from
//! the collection's own events after that.

use opgate_config::{Documents, Read};
use opgate_event::{Doc, Op, Value};

use super::Watch;
use crate::{CollectionKind, Deployment, Mongo, Result, deployment::unless_refused};

/// Whether the stream would use post-images, and does not ask for them yet.
pub(super) fn are_awaited(watch: &Watch, deployment: &Deployment) -> bool {
    // Under a pipeline MongoDB does the look-ups, and it cannot do them for only the updates that have no image.
    let looks_up = watch.documents == Documents::Lookup && watch.stages.is_empty() && watch.ops.contains(&Op::Update);
    looks_up && !watch.post_images && watch.read == Read::ChangeStream && deployment.has_images()
}

/// Whether any watched collection keeps images. Also true if the user may not see the collections' options.
pub(super) async fn are_kept(mongo: &Mongo, watch: &Watch) -> Result<bool> {
    let Some(collections) = unless_refused(mongo.collections_in(&watch.namespaces).await)? else { return Ok(true) };
    let mut watched = collections.iter().filter(|(db, info)| watch.covers(db, &info.name));
    Ok(watched.any(|(_, info)| info.kind == CollectionKind::Collection && info.images != Some(false)))
}

/// Whether a watched collection keeps images from this change event on.
pub(super) async fn begin_with(event: &Doc, mongo: &Mongo, watch: &Watch) -> Result<bool> {
    let event = event.value();
    let is_watched = |namespace| {
        let name = |part| event.get(namespace)?.get(part)?.as_str();
        name("db").zip(name("coll")).is_some_and(|(db, collection)| watch.covers(&db, &collection))
    };
    Ok(match event.get("operationType").and_then(Value::as_raw_str) {
        Some(b"create" | b"modify") => {
            let enabled = event.at("operationDescription.changeStreamPreAndPostImages.enabled");
            enabled.and_then(Value::as_bool) == Some(true) && is_watched("ns")
        }
        Some(b"rename") => is_watched("to") && are_kept(mongo, watch).await?,
        _ => false,
    })
}
