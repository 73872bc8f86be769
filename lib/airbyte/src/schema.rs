//! Finds a collection's top-level fields and their types.
//!
//! MongoDB reduces each document to its field names and type names, so no value leaves the server.

use std::collections::BTreeMap;

use anyhow::bail;
use bson::{RawArrayBuf, RawBson, rawdoc};
use opgate_event::Doc;
use opgate_mongo::Mongo;
use serde_json::{Map, Value as Json, json};

use crate::field_type::FieldType;

/// How many non-empty values are used to infer a field's type.
const TYPED_VALUES: u64 = 10_000;
/// With more distinct field names than this, the names are data and not a schema.
const MAX_FIELDS: usize = 100_000;
const BATCH: u32 = 5000;

#[derive(Default)]
pub struct Schema {
    pub documents: u64,
    fields: BTreeMap<String, Field>,
}

#[derive(Default)]
pub struct Field {
    /// How many documents have it.
    pub count: u64,
    /// The names of the BSON types that decided its type.
    pub bson_types: Vec<String>,
    typed: u64,
}

impl Schema {
    /// Reads every document, or a random sample. `progress` is called with the number read so far.
    pub async fn discover(
        mongo: &Mongo,
        db: &str,
        collection: &str,
        sample: Option<u32>,
        mut progress: impl FnMut(u64),
    ) -> anyhow::Result<Self> {
        let kind = rawdoc! {"$cond": [{"$eq": ["$$this.v", ""]}, "null", {"$type": "$$this.v"}]};
        let pairs = rawdoc! {"$map": {"input": {"$objectToArray": "$$ROOT"}, "in": {"k": "$$this.k", "v": kind}}};
        let sample = sample.map(|size| rawdoc! {"$sample": {"size": i64::from(size)}});
        let stages = sample.into_iter().chain([rawdoc! {"$replaceWith": {"$arrayToObject": pairs}}]);
        let command = rawdoc! {
            "aggregate": collection, "pipeline": stages.map(RawBson::from).collect::<RawArrayBuf>(),
            "cursor": {}, "allowDiskUse": true,
        };
        let mut cursor = mongo.cursor(db, command, Some(BATCH)).await?;
        let mut schema = Self::default();
        while let Some(shapes) = cursor.next_batch().await? {
            for shape in shapes {
                schema.add(&shape);
                if schema.fields.len() > MAX_FIELDS {
                    bail!("{db}.{collection} has over {MAX_FIELDS} top-level fields; nest the names that are data");
                }
            }
            progress(schema.documents);
        }
        Ok(schema)
    }

    fn add(&mut self, shape: &Doc) {
        self.documents += 1;
        for (name, kind) in shape.value().fields() {
            let (name, kind) = (String::from_utf8_lossy(name), kind.as_str().unwrap_or_default());
            match self.fields.get_mut(&*name) {
                Some(field) => field.add(&kind),
                None => self.fields.entry(name.into_owned()).or_default().add(&kind),
            }
        }
    }

    /// `_id`, then the others by name.
    pub fn fields(&self) -> impl Iterator<Item = (&String, &Field)> {
        self.fields.get_key_value("_id").into_iter().chain(self.fields.iter().filter(|(name, _)| *name != "_id"))
    }

    pub fn json_schema(&self) -> Json {
        let properties: Map<_, _> = self.fields().map(|(name, field)| (name.clone(), field.kind().schema())).collect();
        json!({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": properties})
    }
}

impl Field {
    fn add(&mut self, bson_type: &str) {
        self.count += 1;
        if self.typed < TYPED_VALUES && !matches!(bson_type, "null" | "undefined") {
            self.typed += 1;
            if !self.bson_types.iter().any(|known| known == bson_type) {
                self.bson_types.push(bson_type.to_owned());
            }
        }
    }

    pub fn kind(&self) -> FieldType {
        let kinds = self.bson_types.iter().map(|name| FieldType::of_bson(name));
        kinds.reduce(FieldType::merge).unwrap_or(FieldType::String)
    }
}
