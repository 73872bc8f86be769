//! Lists what Opgate's binaries offer to users, by running them.
//!
//! Each line states one fact, such as a flag's variable or a field's type. So an addition only adds lines, and a
//! change is compatible if every earlier line is still there.

mod commands;
mod grpc;
mod json;
mod service;

use std::collections::BTreeSet;

use crate::{Mongo, binaries, opgate, output};

pub async fn describe(mongo: &Mongo) -> BTreeSet<String> {
    let mut lines = Vec::new();
    for binary in binaries() {
        lines.extend(commands::describe(&binary).await);
    }
    let config = output(opgate(&["schema"])).await.success().json();
    lines.extend(json::schema("config", &config));
    let spec = output(opgate(&["airbyte", "spec"])).await.success().json();
    lines.extend(json::schema("airbyte-config", &spec["spec"]["connectionSpecification"]));
    lines.extend(service::describe(mongo).await);
    lines.into_iter().collect()
}
