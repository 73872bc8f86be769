//! A canary is put wherever a secret can be, every kind of failure is caused, and no output may hold it.

use std::time::Duration;

use futures::future::join_all;
use opgate_tests::{
    Authority, Nats, Opgate, Process, Reply, Request, Webhook, eventually, free_port, opgate, output, until,
};
use serde_json::{Value, json};

use super::{Shop, shows, status};

const CANARY: &str = "CANARY";
const VARIABLES: [(&str, &str); 2] = [("SECRET", "CANARY-variable"), ("SIGNING", "whsec_CANARYCANARYCANA")];

#[track_caller]
fn assert_clean(what: &str, text: &str) {
    let leaks = Vec::from_iter(text.lines().filter(|line| line.to_uppercase().contains(CANARY)).map(|line| {
        let at = line.to_ascii_uppercase().find(CANARY).unwrap();
        &line[line.floor_char_boundary(at.saturating_sub(150))..line.floor_char_boundary(at + 50)]
    }));
    assert!(leaks.is_empty(), "a secret is in {what}:\n{}", leaks.join("\n"));
}

/// Answers with the status that the path ends in, and repeats the request in its error, as some gateways do.
fn refuse(request: &Request) -> Reply {
    let status = request.path.split_once("/status").and_then(|(_, rest)| rest.get(..3)?.parse().ok()).unwrap_or(500);
    let reason = format!("no {} for {:?}", request.path, request.header("authorization"));
    let body = json!({"error": {"type": "refused", "reason": reason}}).to_string();
    Reply::status(status).header("location", &request.path).body(body)
}

/// A route for each step and sink that takes a URL.
fn routes_to(name: &str, url: &str, secret: &str, signing: &str) -> [Value; 4] {
    let headers = json!({"authorization": format!("Bearer {secret}"), "x-key": secret});
    let mut elastic = json!({"url": url, "index": name, "timeout": "1s"});
    match name.contains("literal") {
        true => (elastic["user"], elastic["password"]) = ("me".into(), secret.into()),
        false => elastic["api_key"] = secret.into(),
    }
    [
        ("rest", json!([]), json!({"rest": {"url": url, "headers": headers, "secret": signing, "timeout": "1s"}})),
        ("elastic", json!([]), json!({"elastic": elastic})),
        ("once", json!([{"call_once": {"url": url, "headers": headers, "body": {"key": secret}}}]), json!("log")),
        ("plugin", json!([{"plugin": {"url": url, "timeout": "1s"}}]), json!("log")),
    ]
    .map(|(kind, steps, sink)| json!({"name": format!("{kind}-{name}"), "steps": steps, "sinks": [sink]}))
}

fn has_failed(route: &Value) -> bool {
    let parts = [&route["steps"], &route["sinks"][0]["publisher"]];
    route["dead_letters"] != 0 || parts.iter().any(|part| part["problem"].is_object() || part["last_error"].is_object())
}

#[tokio::test]
async fn no_failure_shows_a_secret() {
    let (shop, collector, silent) = (Shop::open().await, Webhook::start().await, Webhook::start().await);
    let untrusted = Webhook::with_tls(&Authority::generate(), false).await;
    let nats = Nats::with_arguments(&["--user=opgate", "--pass=CANARY-nats"]).await;
    let closed = format!("127.0.0.1:{}", free_port());
    shop.hook.reply_with(refuse);
    silent.hold();

    let mut variables = Vec::from(VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let mut routes = Vec::new();
    let refusals = [302, 400, 401, 500].map(|status| (shop.hook.url(), status));
    let others = [format!("http://{closed}"), untrusted.url(), silent.url()].map(|origin| (origin, 200));
    for (at, (origin, status)) in refusals.into_iter().chain(others).enumerate() {
        let url = |secret: &str| {
            format!("{}/{secret}/status{status}?key={secret}", origin.replace("://", &format!("://me:{secret}@")))
        };
        routes.extend(routes_to(&format!("literal{at}"), &url("CANARY-literal"), "CANARY-literal", VARIABLES[1].1));
        // In turn: variables as parts of the URL, as the whole, as its origin, and with a default.
        let (written, value) = match at % 4 {
            0 => (url("${SECRET}"), String::new()),
            1 => (format!("${{URL{at}}}"), url("CANARY-whole")),
            2 => (format!("${{URL{at}}}/CANARY-rest/status{status}"), origin.clone()),
            _ => (format!("${{URL{at}:-{}}}", url("CANARY-default")), String::new()),
        };
        variables.push((format!("URL{at}"), value));
        routes.extend(routes_to(&format!("variable{at}"), &written, "${SECRET}", "${SIGNING}"));
    }
    // `call_once` waits 30 s for an answer.
    routes.retain(|route| !["once-literal6", "once-variable6"].contains(&route["name"].as_str().unwrap()));
    variables.push(("BROKEN".into(), "http://CANARY:CANARY/CANARY{\n".into()));
    routes.extend(routes_to("broken", "${BROKEN}", "${BROKEN}", "${BROKEN}"));
    for (name, origin) in [("target", shop.hook.url()), ("forbidden", format!("http://{closed}"))] {
        let script = format!("e => ({{url: '{origin}/CANARY-script/status400?key=CANARY-script'}})");
        let target = json!({"script": script, "allow_hosts": [shop.hook.url().replace("http://", "")]});
        routes.push(json!({"name": name, "sinks": [{"rest": {"target": target}}]}));
    }
    routes.iter_mut().for_each(|route| route["source"] = "shop".into());
    let failing = routes.len();
    let good = format!("{}&appName=CANARY-mongo", shop.mongo.uri());
    let sources = json!({
        "shop": {"uri": good},
        "denied": {"uri": shop.mongo.uri().replace("://", "://me:CANARY-mongo@")},
        "down": {"uri": format!("mongodb://me:${{SECRET}}@{closed}/?serverSelectionTimeoutMS=500")},
        "malformed": {"uri": "mongodb://me:CANARY/x@127.0.0.1/?CANARY"},
    });
    routes.extend(["denied", "down", "malformed"].map(|name| json!({"name": name, "source": name, "sinks": ["log"]})));
    let database = shop.database.name();
    routes.iter_mut().for_each(|route| route["match"] = json!({"namespace": format!("{database}.orders")}));
    let state = json!({"uri": good, "database": format!("{database}_state")});
    let config = json!({"sources": sources, "state": state, "bus": {"max_queue_size": "4MiB"}, "routes": routes});

    let running = Opgate::new(&config.to_string())
        .env("OPGATE_LOG_LEVEL", "trace")
        .env("OPGATE_TOKEN", "CANARY-token")
        .env("OPGATE_NATS", &nats.url().replace("://", "://opgate:CANARY-nats@"))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("{}/CANARY-otlp", collector.url()))
        .env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=CANARY-otlp")
        .env("OTEL_BSP_SCHEDULE_DELAY", "100");
    let running = variables.iter().fold(running, |running, (name, value)| running.env(name, value)).spawn();
    running.until("a config", async || running.cli(&["status"]).await.stdout.contains("revision")).await;
    shows(&running, "/sources/0/tailer/state", "running").await;
    shop.insert([1]).await;
    until("every route and source to fail", async || {
        let status = status(&running).await;
        assert_clean("status", &format!("{status:#}"));
        status["routes"].as_array().unwrap()[..failing].iter().all(has_failed)
            && status["sources"].as_array().unwrap()[1..].iter().all(|source| source["tailer"]["problem"].is_object())
    })
    .await;
    assert!(shop.hook.requests().iter().any(|sent| sent.header("x-key") == Some("CANARY-variable")));
    until("spans", async || !collector.accepted().is_empty()).await;
    collector.reply_with(refuse);

    let letters = async || running.cli(&["dead-letters", "list", "--json"]).await.json_lines().pop();
    let letter = eventually("a dead letter", letters).await["id"].as_str().unwrap().to_owned();
    let commands = [
        "status".to_owned(),
        "apply -c opgate.yaml --dry-run".into(),
        "dead-letters list --json".into(),
        format!("dead-letters show {letter}"),
        "dead-letters replay --route target".into(),
        "dead-letters discard --route forbidden".into(),
        "pause rest-literal0".into(),
        "resume rest-literal0".into(),
        "backfill denied".into(),
        "seek denied now".into(),
        format!("tail {database}.orders --source denied"),
        "verify elastic-literal1".into(),
        "verify elastic-variable4".into(),
        "reindex elastic-variable1".into(),
    ];
    let mut commands = Vec::from(commands.map(|line| running.cli_command(&Vec::from_iter(line.split(' ')))));
    let mut validate = opgate(&["validate", "--connect"]);
    validate.current_dir(running.directory()).envs(variables);
    let validate = Process::spawn("validate", validate);
    commands.push(opgate(&["status", "--server", &format!("http://me:CANARY@{closed}/CANARY")]));
    let commands = Vec::from_iter(commands.into_iter().map(|command| Process::spawn("a command", command)));
    // Some follow a job that cannot end.
    join_all(commands.iter().map(|command| tokio::time::timeout(Duration::from_secs(5), command.exited()))).await;
    commands.iter().for_each(|command| assert_clean("a command's output", &command.logs()));
    assert_eq!(validate.exited().await.code(), Some(1));
    assert_clean("`validate --connect`", &validate.logs());

    for method in ["Status", "Statistics", "ListStatistics", "ListDeadLetters"] {
        let call = opgate_tests::http().post(running.url(&format!("/api/{method}"))).bearer_auth("CANARY-token");
        assert_clean(method, &call.send().await.unwrap().text().await.unwrap());
    }
    for page in ["/metrics", "/readyz", "/"] {
        assert_clean(page, &running.get(page).await.unwrap().1);
    }
    nats.node(0).kill();
    assert_clean("status without NATS", &running.cli(&["status"]).await.stderr);
    collector.requests().iter().for_each(|sent| assert_clean("a trace", &String::from_utf8_lossy(&sent.body)));
    assert_clean("the log", &running.logs());
}

#[tokio::test]
async fn no_mistake_in_a_config_shows_a_secret() {
    let with_sink = |sink: &str| {
        format!(
            "sources: {{s: {{uri: 'mongodb://h'}}}}\nroutes: [{{name: a, match: {{namespace: a.b}}, sinks: [{sink}]}}]"
        )
    };
    let sinks = [
        "'http://h/CANARY'",
        "{rest: 'http://h/CANARY'}",
        "{rest: {url:http://h/CANARY}}",
        "{rest: {url: 'http://h/CANARY{open'}}",
        "{rest: {url: 'http://me:CANARY/x@h'}}",
        "{rest: {url: 'http://h', headers: 'A: CANARY'}}",
        "{rest: {url: 'http://h', headers: {A:CANARY}}}",
        "{rest: {url: 'http://h', headers: {Authorization Bearer CANARY}}}",
        "{rest: {url: 'http://h', secret: 'CANARY!'}}",
        "{rest: {url: 'http://h', secret: 'CANARY${'}}",
        "{rest: {url: 'http://h', secret: *CANARY}}",
        "{elastic: {url: 'h/CANARY', password: CANARY}}",
    ];
    let sources = ["{s: 'mongodb://me:CANARY@h'}", "{'mongodb://me:CANARY@h': {}}", "{s: {uri: \"CANARY\\q\"}}"];
    let directory = tempfile::tempdir().unwrap();
    for config in sinks.map(with_sink).into_iter().chain(sources.map(|sources| format!("sources: {sources}"))) {
        std::fs::write(directory.path().join("opgate.yaml"), &config).unwrap();
        let mut validate = opgate(&["validate"]);
        validate.current_dir(directory.path());
        let refused = output(validate).await;
        assert_eq!(refused.code, 2, "{config}");
        assert_clean(&config, &refused.stderr);
    }
}
