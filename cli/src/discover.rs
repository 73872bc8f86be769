//! `opgate discover`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use opgate_airbyte::Schema;
use opgate_mongo::{CollectionInfo, CollectionKind, Mongo, unless_refused};

use crate::operate::table::{plain, table};

/// How often progress is logged where there is no terminal for a bar.
const REPORT_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Discover {
    /// The MongoDB URI. Its user needs only `read` on the database.
    #[arg(long, env = "OPGATE_URI", hide_env_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    uri: String,
    database: String,
    /// Read this many random documents of each collection, and not all of them.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sample: Option<u32>,
    /// Print one object that holds a JSON Schema for each collection, by name.
    #[arg(long)]
    json: bool,
}

impl Discover {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let mongo = opgate_mongo::connect(&self.uri).await?;
        let collections = mongo.collections(&self.database).await?;
        ensure!(
            !collections.is_empty(),
            "the database `{}` has no collection that this user may read; check its name and the user's roles",
            self.database
        );
        let mut schemas = Vec::new();
        for collection in &collections {
            let schema = self.schema(&mongo, collection).await;
            schemas.push((&*collection.name, schema.with_context(|| format!("cannot read `{}`", collection.name))?));
        }
        let text = if self.json {
            let by_name = schemas.iter().map(|(name, schema)| (*name, schema.json_schema()));
            format!("{:#}\n", by_name.collect::<serde_json::Value>())
        } else {
            fields(&schemas)
        };
        crate::print(&text).map(|()| ExitCode::SUCCESS)
    }

    async fn schema(&self, mongo: &Mongo, collection: &CollectionInfo) -> anyhow::Result<Schema> {
        let name = collection.name.as_str();
        let stored = match collection.kind {
            CollectionKind::Collection => unless_refused(mongo.collection(&self.database, name).count().await)?,
            CollectionKind::View | CollectionKind::TimeSeries => None,
        };
        let total = stored.into_iter().chain(self.sample.map(u64::from)).min();
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_message(plain(name));
        bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len}, {eta} left")?);
        let mut reported = Instant::now();
        let progress = |read| {
            bar.set_position(read);
            if bar.is_hidden() && reported.elapsed() >= REPORT_EVERY {
                reported = Instant::now();
                let of = total.map(|total| format!(" of {total}")).unwrap_or_default();
                eprintln!("{}: read {read}{of} documents", plain(name));
            }
        };
        let schema = Schema::discover(mongo, &self.database, name, self.sample, progress).await;
        bar.finish_and_clear();
        schema
    }
}

fn fields(schemas: &[(&str, Schema)]) -> String {
    let mut rows = Vec::new();
    for (collection, schema) in schemas {
        if schema.documents == 0 {
            rows.push([collection, "-", "-", "0", "-"].map(String::from));
        }
        rows.extend(schema.fields().map(|(name, field)| {
            let count = format!("{} of {}", field.count, schema.documents);
            [collection, name.as_str(), field.kind().name(), &count, &field.bson_types.join(", ")].map(String::from)
        }));
    }
    table(["COLLECTION", "FIELD", "TYPE", "DOCUMENTS", "BSON TYPES"], rows)
}
