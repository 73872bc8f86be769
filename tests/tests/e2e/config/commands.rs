use opgate_tests::{Authority, Mongo, Search, Webhook, free_port};

use super::{opgate_in, opgate_on};

#[tokio::test]
async fn the_starter_is_valid_passes_its_test_and_is_never_overwritten() {
    let directory = tempfile::tempdir().unwrap();
    let run = async |command| opgate_in(directory.path(), &[command]).await;
    let missing = run("validate").await;
    assert!(missing.code == 2 && missing.stderr.contains("opgate init"), "{missing:?}");

    for command in ["init", "validate", "test"] {
        run(command).await.success();
    }
    // As it is, and with the match that its comments suggest.
    let starter = std::fs::read_to_string(directory.path().join("opgate.yaml")).unwrap();
    let suggested = ["ops", "query", "changed"]
        .iter()
        .fold(starter.clone(), |text, key| text.replace(&format!("# {key}:"), &format!("{key}:")));
    for config in [starter, suggested] {
        opgate_on("opgate.yaml", &config, &["validate", "--strict"]).await.success();
    }

    std::fs::write(directory.path().join("opgate.yaml"), "mine").unwrap();
    assert_eq!(run("init").await.code, 1);
    assert_eq!(std::fs::read_to_string(directory.path().join("opgate.yaml")).unwrap(), "mine");
}

#[tokio::test]
async fn a_bad_config_exits_2_with_every_problem_from_each_command_that_reads_one() {
    let config = "sources:\n  shop: {uri: 'mongodb://h', befor: true}\nroutes:\n  - name: r\n    match: {namespace: a.b}\n    sinks: [lgo]\n";
    for command in ["validate", "test", "run"] {
        let output = opgate_on("bad.yaml", config, &[command, "-c", "bad.yaml"]).await;
        assert_eq!((output.code, &*output.stdout), (2, ""), "{output:?}");
        for part in ["bad.yaml:2:30", "did you mean `before`?", "bad.yaml:6:13", "did you mean `log`?"] {
            assert!(output.stderr.contains(part), "{output:?}");
        }
    }
}

#[tokio::test]
async fn run_names_every_variable_that_is_not_set_and_validate_needs_none() {
    let config = "sources: {shop: {uri: 'mongodb://${UNSET_USER}@${UNSET_HOST}'}}
routes:
  - name: r
    match: {namespace: a.b, script: 'e => `${IN_SCRIPT}`'}
    steps: [call_once: {url: '${WITH_DEFAULT:-http://h}', body: {key: '${UNSET_KEY}'}}]
    sinks: [rest: {url: '${UNSET_HOOK}/{op}'}]
tests: [{name: t, event: {op: drop, db: a, collection: b}, expect: {r/rest: [url: '${IN_TEST}']}}]";
    opgate_on("opgate.yaml", config, &["validate"]).await.success();

    let output = opgate_on("opgate.yaml", config, &["run"]).await;

    assert_eq!((output.code, output.stderr.matches("error:").count()), (2, 4), "{output:?}");
    for part in ["UNSET_USER", "UNSET_HOST", "UNSET_KEY", "UNSET_HOOK, which is not set\n  --> opgate.yaml:6:25"] {
        assert!(output.stderr.contains(part), "{output:?}");
    }
}

#[tokio::test]
async fn the_schema_describes_every_key_and_allows_no_other() {
    let schema = opgate_on("unused", "", &["schema"]).await.success().json();
    assert_eq!(schema["$defs"]["rest"]["properties"]["concurrency"]["default"], 64);
    let definitions = schema["$defs"].as_object().unwrap();
    for section in definitions.values().chain([&schema]).filter(|section| section.get("properties").is_some()) {
        assert_eq!(section["additionalProperties"], false);
        assert!(section["properties"].as_object().unwrap().values().all(|key| key["description"].is_string()));
    }
    for reference in schema.to_string().split("#/$defs/").skip(1) {
        assert!(definitions.contains_key(reference.split('"').next().unwrap()));
    }
}

#[tokio::test]
async fn connect_names_each_endpoint_that_cannot_be_used_and_sets_no_webhook_off() {
    let (mongo, hook, search) = (Mongo::shared().await, Webhook::start().await, Search::shared());
    let untrusted = Webhook::with_tls(&Authority::generate(), false).await;
    let db = mongo.database();
    db.create_collection("orders").await.unwrap();
    let validate = async |sinks: String| {
        let (uri, db) = (mongo.uri(), db.name());
        let relate = format!("relate: [{{from: {db}.customers, to: {db}.orders, to_field: customerId}}]");
        let steps = "steps: [lookup: {from: orders, local_field: _id, foreign_field: parentId, as: parts}]";
        let routes = format!("routes: [{{name: r, match: {{namespace: {db}.orders}}, {steps}, sinks: [{sinks}]}}]");
        let config = format!("sources: {{shop: {{uri: '{uri}', {relate}}}}}\n{routes}");
        opgate_on("opgate.yaml", &config, &["validate", "--connect"]).await
    };

    let sound = validate(format!("rest: {{url: '{}/fire/{{op}}'}}, elastic: {{url: '{}'}}", hook.url(), search.url()))
        .await
        .success();
    for part in ["warning", "no index on `customerId`", "create an index on {\"parentId\": 1}"] {
        assert!(sound.stderr.contains(part), "{sound:?}");
    }
    assert!(hook.requests().iter().all(|request| request.method == "HEAD" && request.path == "/"));

    let closed = format!("127.0.0.1:{}", free_port());
    let sinks = format!(
        "rest: {{name: closed, url: 'http://me:hunter2@{closed}/x'}}, rest: {{name: private, url: '{}'}}, \
         rest: {{name: unset, url: '${{UNSET_HOOK}}'}}, elastic: {{url: 'http://{closed}'}}",
        untrusted.url()
    );
    let failed = validate(sinks).await;
    assert!(failed.code == 1 && !failed.stderr.contains("hunter2"), "{failed:?}");
    for part in
        [&format!("r/closed: cannot connect to http://{closed}"), "tls.ca_file", "UNSET_HOOK", "error: sink r/elastic"]
    {
        assert!(failed.stderr.contains(part), "{failed:?}");
    }
}

#[tokio::test]
async fn connect_names_a_standalone_server_and_a_missing_privilege_at_once() {
    let (standalone, guarded) = tokio::join!(Mongo::private().standalone().start(), Mongo::private().auth().start());
    let (alone, denied) = (standalone.uri(), guarded.user("reader", &[("read", "other")]).await);
    let route = |name| format!("{{name: {name}, source: {name}, match: {{namespace: shop.orders}}, sinks: [log]}}");
    let routes = ["alone", "denied"].map(route).join(", ");
    let config = format!("sources: {{alone: {{uri: '{alone}'}}, denied: {{uri: '{denied}'}}}}\nroutes: [{routes}]");

    let output = opgate_on("opgate.yaml", &config, &["validate", "--connect"]).await;

    assert!(output.code == 1 && !output.stderr.contains("secret"), "{output:?}");
    for part in
        ["source alone: MongoDB is a standalone", "--replSet", "source denied: MongoDB denied", "`read` on `shop`"]
    {
        assert!(output.stderr.contains(part), "{output:?}");
    }
}
