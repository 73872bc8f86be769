//! The vectors that a model has given, in the state database. All routes share them.
//!
//! The first vector that is stored for a text stays. A server's last digits vary with the batch that a text is in, and
//! `verify` would report that as a difference.

use std::{collections::HashMap, sync::OnceLock};

use bson::{Binary, RawDocumentBuf, rawdoc, spec::BinarySubtype};
use opgate_bus::{Failure, Fault};
use opgate_config::{Embed, Plan, Route};
use opgate_mongo::state::{Key, Write};
use sha2::{Digest, Sha256};

use crate::state::StateTable;

pub struct Vectors {
    table: StateTable,
    model: String,
    dimensions: Option<usize>,
    length: OnceLock<usize>,
}

impl Vectors {
    pub fn new(plan: &Plan, route: &Route, options: &Embed) -> Result<Self, Fault> {
        let table = StateTable::new(plan, route, "embeddings".to_owned())?;
        Ok(Self { table, model: options.model.clone(), dimensions: options.dimensions, length: OnceLock::new() })
    }

    /// It holds a hash of the text, so the state database has no copy of it.
    pub fn key(&self, text: &str) -> Key {
        let hash = Binary { subtype: BinarySubtype::Generic, bytes: Sha256::digest(text).to_vec() };
        Key::new(&self.model, &self.dimensions.unwrap_or(0).to_string(), &rawdoc! {"_id": hash})
    }

    pub async fn get(&self, keys: &[Key]) -> Result<HashMap<Key, Vec<f64>>, Failure> {
        let records = self.table.table().await?.get(keys).await?;
        let vectors = records.into_iter().filter_map(|(key, record)| {
            let (numbers, _) = record.value.get_binary("vector").ok()?.bytes.as_chunks();
            Some((key, numbers.iter().copied().map(f64::from_le_bytes).collect()))
        });
        Ok(vectors.collect())
    }

    /// Returns what is stored for these keys afterwards.
    pub async fn add(&self, vectors: Vec<(Key, Vec<f64>)>) -> Result<HashMap<Key, Vec<f64>>, Failure> {
        let keys: Vec<_> = vectors.iter().map(|(key, _)| key.clone()).collect();
        let write = |(key, vector): (Key, Vec<f64>)| {
            let bytes = vector.into_iter().flat_map(f64::to_le_bytes).collect();
            unless_present(key, rawdoc! {"vector": Binary { subtype: BinarySubtype::Generic, bytes }})
        };
        self.table.table().await?.write(&Vec::from_iter(vectors.into_iter().map(write))).await?;
        self.get(&keys).await
    }

    /// The length that a vector must have: `dimensions`, or else the most common one in the model's first answer.
    pub async fn length(&self, answer: &[Vec<f64>]) -> Result<usize, Failure> {
        let lengths = || answer.iter().map(Vec::len).filter(|length| *length > 0);
        let common = lengths().max_by_key(|length| lengths().filter(|other| other == length).count());
        let (None, Some(common)) = (self.dimensions, common) else { return Ok(self.dimensions.unwrap_or(0)) };
        if let Some(length) = self.length.get() {
            return Ok(*length);
        }
        let (table, key) = (self.table.table().await?, Key::new(&self.model, "", &rawdoc! {"_id": "length"}));
        table.write(&[unless_present(key.clone(), rawdoc! {"length": common as i64})]).await?;
        let stored = table.get(&[key]).await?.into_values().find_map(|record| record.value.get_i64("length").ok());
        Ok(*self.length.get_or_init(|| stored.map_or(common, |length| length as usize)))
    }
}

/// Of the table's writes, only a mark leaves an existing value as it is.
fn unless_present(key: Key, first_value: RawDocumentBuf) -> Write {
    Write::Mark { key, mark: String::new(), first_value }
}
