//! A real embeddings server: llama.cpp with a small public model.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Process, fixture, free_port, http, programs};

const LLAMA_CPP: &str = "9222=cpu*";
const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

/// It takes texts of up to 512 tokens, and gives 384 numbers.
pub struct Embedder {
    process: Process,
    url: String,
}

impl Embedder {
    /// The server's program and the model's file, installed on first use.
    pub fn install() -> (PathBuf, PathBuf) {
        let model = programs::cache().join("all-MiniLM-L6-v2.gguf");
        let _alone = programs::lock(&model);
        if !model.exists() {
            let (python, unfinished) =
                (programs::python("tests/fixtures/embeddings/requirements.txt"), model.with_extension("part"));
            programs::run(Command::new(python).arg(fixture("embeddings/convert.py")).arg(MODEL).arg(&unfinished));
            std::fs::rename(unfinished, &model).unwrap();
        }
        (programs::conda("llama.cpp", LLAMA_CPP).join("bin/llama-server"), model)
    }

    pub async fn start() -> Self {
        let ((server, model), port) = (Self::install(), free_port());
        let mut command = Command::new(server);
        command.arg("-m").arg(model).args(["--embeddings", "--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["-c", "512", "-ub", "512", "-np", "1", "--threads", "1"]);
        let embedder =
            Self { process: Process::spawn("llama-server", command), url: format!("http://127.0.0.1:{port}") };
        let health = async || http().get(format!("{}/health", embedder.url)).send().await;
        embedder.process.until("the model", async || health().await.is_ok_and(|reply| reply.status() == 200)).await;
        embedder
    }

    pub fn url(&self) -> String {
        format!("{}/v1/embeddings", self.url)
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub async fn vector(&self, text: &str) -> Vec<f64> {
        let reply = http().post(self.url()).json(&json!({"input": [text]})).send().await.unwrap();
        serde_json::from_value(reply.json::<Value>().await.unwrap()["data"][0]["embedding"].take()).unwrap()
    }
}
