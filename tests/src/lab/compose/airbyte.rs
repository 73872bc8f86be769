//! The Dockerfile's `airbyte` target, run in both ways that Airbyte starts a connector.

use std::process::Command;

use anyhow::{Result, ensure};
use bson::doc;
use opgate_tests::{output, repository, unique};
use serde_json::{Value, json};

use super::{docker, stack::Stack};

/// A tag, which is removed when this is dropped.
struct Connector(String);

pub async fn check(stack: &Stack, mongo: &mongodb::Client) -> Result<()> {
    let connector = Connector(format!("{}:local", unique("opgate-airbyte")));
    let mut build = Command::new("docker");
    build.args(["build", "--quiet", "--target=airbyte", "--tag", &connector.0]).arg(repository());
    build.args(["RUST_IMAGE", "BASE_IMAGE"].map(|image| format!("--build-arg={image}={}", stack.variable(image))));
    build.env("DOCKER_BUILDKIT", "0");
    output(build).await.success();

    // The protocol's own form: the arguments go to the image's entry point.
    let spec = messages(&docker(&["run", "--rm", "--network=none", &connector.0, "spec"]).await, "SPEC");
    ensure!(spec.len() == 1, "`spec` gave {spec:?}");

    mongo.database("airbyte").collection("users").insert_one(doc! {"_id": 1, "name": "Ada"}).await?;
    let config = json!({"host": "mongo", "replica_set": "rs0", "database": "airbyte"});
    // The platform's form: a shell runs the variable, from another directory, on files in /airbyte.
    let platform = async |arguments: &str, catalog: &Value| {
        let script = r#"set -e; printf %s "$1" > /airbyte/config.json; printf %s "$2" > /airbyte/catalog.json
            [ "$(id -un)" = airbyte ]; eval "$AIRBYTE_ENTRYPOINT $3 --config /airbyte/config.json""#;
        let (network, config, catalog) = (stack.network(), config.to_string(), catalog.to_string());
        let run = ["run", "--rm", "--cap-drop=ALL", "--workdir=/tmp", "--entrypoint=sh", "--network", &network];
        docker(&[&run[..], &[connector.0.as_str(), "-c", script, "sh", &config, &catalog, arguments]].concat()).await
    };
    let status = messages(&platform("check", &Value::Null).await, "CONNECTION_STATUS");
    ensure!(status.iter().any(|it| it["connectionStatus"]["status"] == "SUCCEEDED"), "`check` gave {status:?}");
    let found = messages(&platform("discover", &Value::Null).await, "CATALOG");
    ensure!(found.len() == 1, "`discover` gave {found:?}");
    let stream = &found[0]["catalog"]["streams"][0];
    let catalog =
        json!({"streams": [{"stream": stream, "sync_mode": "incremental", "destination_sync_mode": "append"}]});
    let records = messages(&platform("read --catalog /airbyte/catalog.json", &catalog).await, "RECORD");
    ensure!(records.len() == 1 && records[0]["record"]["data"]["name"] == "Ada", "`read` gave {records:?}");
    eprintln!("The Airbyte image answered spec, check, discover and read");
    Ok(())
}

fn messages(stdout: &str, kind: &str) -> Vec<Value> {
    let all = stdout.lines().map(|line| serde_json::from_str::<Value>(line).expect("only JSON on stdout"));
    all.filter(|message| message["type"] == kind).collect()
}

impl Drop for Connector {
    fn drop(&mut self) {
        Command::new("docker").args(["image", "rm", &self.0]).output().ok();
    }
}
