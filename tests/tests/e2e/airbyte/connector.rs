//! Runs the connector as Airbyte does, and keeps everything that it says for [`Connector::validate`].

use std::{process::Command, sync::Mutex};

use mongodb::Database;
use opgate_tests::{Mongo, fixture, opgate, output, programs};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Connector {
    directory: TempDir,
    said: Mutex<String>,
}

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub messages: Vec<Value>,
}

impl Connector {
    pub fn new(config: &Value) -> Self {
        let connector = Self { directory: tempfile::tempdir().unwrap(), said: Mutex::default() };
        connector.configure(config);
        connector
    }

    pub fn of(mongo: &Mongo, db: &Database) -> Self {
        Self::new(&json!({"uri": mongo.uri(), "database": db.name()}))
    }

    pub fn configure(&self, config: &Value) {
        self.write("config.json", config);
    }

    pub async fn run(&self, arguments: &[&str]) -> Run {
        let mut command = opgate(&[&["airbyte"], arguments].concat());
        command.current_dir(&self.directory).env_remove("SSL_CERT_FILE");
        let ended = output(command).await;
        self.said.lock().unwrap().push_str(&ended.stdout);
        Run { code: ended.code, messages: ended.json_lines() }
    }

    pub async fn check(&self) -> Value {
        self.run(&["check", "--config", "config.json"]).await.success().last("CONNECTION_STATUS")["connectionStatus"]
            .clone()
    }

    pub async fn discover(&self) -> Vec<Value> {
        let run = self.run(&["discover", "--config", "config.json"]).await.success();
        run.last("CATALOG")["catalog"]["streams"].as_array().unwrap().clone()
    }

    /// `state` is the `state` of an earlier message, or null.
    pub async fn read(&self, streams: &[Value], state: &Value) -> Run {
        self.write("catalog.json", &json!({"streams": streams}));
        self.write("state.json", &state.as_object().into_iter().cloned().collect());
        self.run(&["read", "--config", "config.json", "--catalog", "catalog.json", "--state", "state.json"]).await
    }

    /// Checks every message so far against Airbyte's models, and every record against its discovered schema.
    pub async fn validate(self) {
        let (said, file) = (self.said.into_inner().unwrap(), self.directory.path().join("messages.jsonl"));
        std::fs::write(&file, &said).unwrap();
        let mut python = Command::new(programs::python("tests/fixtures/airbyte/requirements.txt"));
        python.arg(fixture("airbyte/validate.py")).arg(file);
        assert_eq!(output(python).await.success().json(), said.lines().count());
    }

    /// As an editor on Windows would save it.
    fn write(&self, name: &str, json: &Value) {
        std::fs::write(self.directory.path().join(name), format!("\u{feff}{json:#}\n\n").replace('\n', "\r\n"))
            .unwrap();
    }
}

/// An entry of a configured catalog.
pub fn configured(stream: &Value, mode: &str, cursor: &[&str]) -> Value {
    json!({"stream": stream, "sync_mode": mode, "cursor_field": cursor, "destination_sync_mode": "append"})
}

impl Run {
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, 0, "{:?}", self.messages.last());
        self
    }

    pub fn all<'r>(&'r self, kind: &'r str) -> impl Iterator<Item = &'r Value> {
        self.messages.iter().filter(move |message| message["type"] == kind)
    }

    pub fn last<'r>(&'r self, kind: &'r str) -> &'r Value {
        self.all(kind).last().unwrap_or_else(|| panic!("no {kind} in {self:?}"))
    }

    pub fn data(&self) -> Vec<&Value> {
        self.all("RECORD").map(|message| &message["record"]["data"]).collect()
    }

    pub fn ids(&self) -> Vec<Value> {
        self.data().into_iter().map(|data| data["_id"].clone()).collect()
    }

    pub fn state(&self) -> &Value {
        &self.last("STATE")["state"]
    }

    /// Each state, and how many records came before it.
    pub fn checkpoints(&self) -> Vec<(&Value, usize)> {
        let mut records = 0;
        let states = self.messages.iter().filter_map(|message| {
            records += usize::from(message["type"] == "RECORD");
            message.get("state").map(|state| (state, records))
        });
        states.collect()
    }

    pub fn logs(&self) -> String {
        self.all("LOG").map(|message| message["log"]["message"].as_str().unwrap()).collect()
    }

    /// The first error that it traced.
    pub fn error(&self) -> &Value {
        self.all("TRACE").find_map(|message| message["trace"].get("error")).unwrap_or_else(|| panic!("{self:?}"))
    }
}
