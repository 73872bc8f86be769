//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use opgate_tests::{Process, eventually, free_port, http, programs, until};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const ENTER: &str = "\u{e007}";
pub const LEFT: &str = "\u{e012}";

pub struct Browser {
    session: String,
    _processes: [Process; 2],
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        programs::debian("chromedriver", "chromium-driver");
        let (profile, debugging, port) = (TempDir::new().unwrap(), free_port(), free_port());
        // Started here and not by the driver, so that it ends with the test whatever happens.
        let mut chromium = Command::new("chromium");
        chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]);
        chromium.args(["--disable-background-networking", "--disable-component-update", "--no-first-run"]);
        chromium.args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--window-size=1280,900"]);
        chromium.arg(format!("--remote-debugging-port={debugging}"));
        chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg("about:blank");
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={port}"));
        let processes = [Process::spawn("chromium", chromium), Process::spawn("chromedriver", driver)];
        processes[0].wait_for_log("DevTools listening").await;

        let options = json!({"goog:chromeOptions": {"debuggerAddress": format!("127.0.0.1:{debugging}")}});
        let (url, wanted) =
            (format!("http://127.0.0.1:{port}/session"), json!({"capabilities": {"alwaysMatch": options}}));
        let session = eventually("a WebDriver session", async || send(&url, &wanted).await.ok()).await;
        let session = format!("{url}/{}", session["sessionId"].as_str().unwrap());
        Self { session, _processes: processes, _profile: profile }
    }

    pub async fn command(&self, path: &str, body: Value) -> Value {
        send(&format!("{}/{path}", self.session), &body).await.unwrap()
    }

    pub async fn open(&self, url: &str) {
        self.command("url", json!({"url": url})).await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.command("execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// The visible text of each element that matches, with its white space collapsed.
    pub async fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(
            self.evaluate(&format!(r"{all}.map(e => e.innerText.replace(/\s+/g, ' ').trim())")).await,
        )
        .unwrap()
    }

    pub async fn wait_for(&self, selector: &str, text: &str) {
        until(&format!("`{text}` in {selector}"), async || self.texts(selector).await.join(" ").contains(text)).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    pub async fn press(&self, selector: &str, keys: &str) {
        self.act(selector, "value", json!({"text": keys})).await;
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let (url, search) = (format!("{}/element", self.session), json!({"using": "css selector", "value": selector}));
        eventually(&format!("{selector} to take a {action}"), async || {
            let element = send(&url, &search).await.ok()?;
            send(&format!("{url}/{}/{action}", element.as_object()?.values().next()?.as_str()?), &body).await.ok()
        })
        .await;
    }
}

async fn send(url: &str, body: &Value) -> Result<Value, String> {
    let reply = http().post(url).json(body).send().await.map_err(|error| error.to_string())?;
    let (succeeded, mut reply) = (reply.status().is_success(), reply.json::<Value>().await.unwrap());
    if succeeded { Ok(reply["value"].take()) } else { Err(reply["value"]["message"].to_string()) }
}
