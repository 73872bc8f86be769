//! The streams that a database offers.

use std::time::{Duration, Instant};

use opgate_mongo::{CollectionKind, ErrorKind};
use serde_json::{Value as Json, json};

use crate::{
    configured::{CURSOR, DELETED_AT, UPDATED_AT},
    failure::Failure,
    field_type::FieldType,
    messages::log,
    schema::Schema,
    settings::Database,
};

const REPORT_EVERY: Duration = Duration::from_secs(10);

pub async fn discover(database: &Database) -> Result<Vec<Json>, Failure> {
    database.check().await?;
    let has_changes = match database.mongo.deployment().await {
        Err(standalone) if standalone.kind == ErrorKind::Unsupported => false,
        deployment => deployment.map(|_| true)?,
    };
    let mut streams = Vec::new();
    for collection in database.mongo.collections(&database.name).await? {
        let mut reported = Instant::now();
        let progress = |read| {
            if reported.elapsed() >= REPORT_EVERY {
                reported = Instant::now();
                // Ignore the error: if stdout is closed, writing the catalog fails too.
                let _ = log("INFO", &format!("`{}`: looked for fields in {read} documents", collection.name));
            }
        };
        let schema = Schema::discover(&database.mongo, &database.name, &collection.name, database.sample, progress);
        let mut stream = json!({
            "name": collection.name,
            "namespace": database.name,
            "json_schema": schema.await?.json_schema(),
            "supported_sync_modes": ["full_refresh"],
            "is_resumable": false,
        });
        if collection.kind == CollectionKind::Collection {
            make_incremental(&mut stream, has_changes);
        }
        streams.push(stream);
    }
    Ok(streams)
}

fn make_incremental(stream: &mut Json, has_changes: bool) {
    stream["supported_sync_modes"] = json!(["full_refresh", "incremental"]);
    stream["is_resumable"] = true.into();
    stream["source_defined_cursor"] = false.into();
    stream["source_defined_primary_key"] = json!([["_id"]]);
    let properties = &mut stream["json_schema"]["properties"];
    // An empty collection has a primary key too.
    if properties["_id"].is_null() {
        properties["_id"] = FieldType::String.schema();
    }
    if has_changes {
        properties[UPDATED_AT] = FieldType::DateTime.schema();
        properties[DELETED_AT] = FieldType::DateTime.schema();
        properties[CURSOR] = FieldType::Integer.schema();
        stream["default_cursor_field"] = json!([CURSOR]);
    }
}
