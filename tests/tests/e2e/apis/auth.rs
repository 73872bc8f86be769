//! `auth`, on the `rest` and `elastic` sinks.

use std::sync::{Arc, Mutex};

use bson::doc;
use opgate_tests::{Reply, S3, eventually};
use serde_json::json;

use super::{Shop, causes, form, pairs, problem};

#[tokio::test]
async fn a_token_is_renewed_when_its_file_changes_it_is_refused_or_it_is_about_to_expire() {
    let shop = Shop::open().await;
    // The oldest token that the API still accepts, and whether the issuer works.
    let (state, mut issued, mut brief) = (Arc::new(Mutex::new((1, false))), 0, 0);
    let shared = state.clone();
    shop.api.reply_with(move |request| {
        let (oldest, issues) = *shared.lock().unwrap();
        let authorization = request.header("authorization").unwrap_or_default();
        let token =
            |name: String, life| Reply::ok().body(json!({"access_token": name, "expires_in": life}).to_string());
        match request.path.as_str() {
            "/token" if !issues => Reply::status(400).body(r#"{"error": "invalid_scope", "echo": "s3cret value"}"#),
            // `app:s3cret+value`
            "/token" if authorization == "Basic YXBwOnMzY3JldCt2YWx1ZQ==" => {
                issued += 1;
                token(format!("token-{issued}"), json!(3600))
            }
            "/brief-token" if request.text().contains("client_secret=other") => {
                brief += 1;
                token(format!("brief-{brief}"), json!("2"))
            }
            "/token" | "/brief-token" => Reply::status(401).body(r#"{"error": "invalid_client"}"#),
            "/oauth" if authorization < format!("Bearer token-{oldest}").as_str() => {
                Reply::status(401).body(authorization)
            }
            "/file" if authorization != "Bearer second-token" => Reply::status(401),
            _ => Reply::ok(),
        }
    });
    let routes = [
        ("file", "sinks: [rest: {url: '$API/file', auth: {bearer_file: ./token}}]"),
        (
            "oauth",
            "sinks: [rest: {url: '$API/oauth', keep_response: true,
              auth: {oauth2: {token_url: '$API/token', client_id: app, client_secret: '${SECRET}', scopes: [read, write]}}}]",
        ),
        ("short", "sinks: [rest: {url: '$API/short', auth: {oauth2: {token_url: '$API/brief-token', client_id: app, client_secret: other}}}]"),
    ];
    let opgate = shop.opgate(&routes).env("SECRET", "s3cret value").start().await;

    shop.insert("file", [doc! {}]).await;
    shop.insert("oauth", (0..20).map(|id| doc! {"_id": id})).await;
    problem(&opgate, "cannot read `auth.bearer_file` ./token").await;
    problem(&opgate, "invalid_scope").await;
    opgate.write("token", "first-token");
    state.lock().unwrap().1 = true;
    opgate.until("the first token", async || !shop.requests("/file").is_empty()).await;
    opgate.write("token", "\u{feff}second-token\r\n\r\n");
    shop.accepted("/file", 1).await;

    shop.accepted("/oauth", 20).await;
    let asked = shop.accepted("/token", 1).await;
    assert_eq!(
        (asked.len(), form(&asked[0])),
        (1, pairs(&[("grant_type", "client_credentials"), ("scope", "read write")]))
    );
    state.lock().unwrap().0 = 2;
    shop.insert("oauth", (20..40).map(|id| doc! {"_id": id})).await;
    shop.accepted("/oauth", 40).await;
    assert_eq!(shop.accepted("/token", 2).await.len(), 2);

    // This API refuses no token, so only its age can renew it.
    eventually("a renewal", async || {
        shop.insert("short", [doc! {}]).await;
        shop.requests("/short").into_iter().find(|request| request.header("authorization") == Some("Bearer brief-2"))
    })
    .await;
    assert_eq!(
        shop.requests("/brief-token").iter().filter(|request| request.header("authorization").is_some()).count(),
        1
    );

    assert!(causes(&opgate, 0).await.is_empty());
    let shown = opgate.cli(&["deliveries", "oauth", "--failed", "--json"]).await.success().stdout + &opgate.logs();
    assert!(
        shown.contains("401") && !["s3cret", "token-1", "first-token"].iter().any(|secret| shown.contains(secret)),
        "{shown}"
    );
}

#[tokio::test]
async fn a_real_server_accepts_the_aws_signature_and_a_wrong_key_is_waited_out() {
    let (shop, s3) = tokio::join!(Shop::open(), S3::start("orders"));
    let sink = format!(
        "sinks: [rest: {{url: '{}/orders/day=1/{{key._id}}?x-id=Put%20Object', method: PUT, body: {{n: '{{document.n}}'}},
          headers: {{X-Amz-Meta-Op: '{{op}}'}}, auth: {{aws: {{region: eu-north-1, service: s3}}}}}}]",
        s3.url()
    );
    let profile =
        |secret: &str| format!("[default]\naws_access_key_id = {}\naws_secret_access_key = {secret}\n", S3::KEY_ID);
    let opgate = shop.opgate(&[("orders", &sink)]).file("keys", &profile("wrong"));
    let opgate = opgate
        .env("AWS_SHARED_CREDENTIALS_FILE", "keys")
        .env("AWS_ACCESS_KEY_ID", "")
        .env("AWS_PROFILE", "default")
        .start()
        .await;

    shop.insert("orders", [doc! {"_id": "plain", "n": 1}, doc! {"_id": "a b+é&%", "n": 2}]).await;
    problem(&opgate, "403").await;
    opgate.write("keys", &profile(S3::SECRET));

    for (key, body) in [("plain", r#"{"n":"1"}"#), ("a%20b%2B%C3%A9%26%25", r#"{"n":"2"}"#)] {
        assert_eq!(eventually(key, async || s3.object(&format!("orders/day=1/{key}")).await).await, body);
    }
    assert!(causes(&opgate, 0).await.is_empty());
}

#[tokio::test]
async fn an_index_takes_the_same_auth_and_the_import_writes_it() {
    let shop = Shop::open().await;
    shop.api.reply_with(|request| match request.header("authorization") {
        Some("Bearer old") => Reply::status(401),
        _ if request.path == "/token" => Reply::ok().body(r#"{"access_token": "old"}"#),
        _ => Reply::ok().body(r#"{"version": {"number": "2.19.0"}}"#),
    });
    let toml = format!(
        "mongo-url = '{}'\nelasticsearch-urls = ['{}/search']\nchange-stream-namespaces = ['{}.a']\n\
         elasticsearch-user = 'unused'\n[aws-connect]\naccess-key = 'AKIA'\nsecret-key = 'hunter2'\nregion = 'eu-north-1'\n",
        shop.mongo.uri(),
        shop.api.url(),
        shop.db.name()
    );
    let sink = "sinks: [elastic: {url: '$API/refusing', auth: {oauth2: {token_url: '$API/token', client_id: a, client_secret: b}}}]";
    let folder = shop.opgate(&[("a", sink)]).file("m.toml", &toml);
    let run = async |arguments: &[&str]| {
        let mut command = opgate_tests::opgate(arguments);
        command
            .current_dir(folder.directory())
            .envs([("AWS_ACCESS_KEY_ID", "AKIA"), ("AWS_SECRET_ACCESS_KEY", "hunter2")]);
        opgate_tests::output(command).await
    };

    // A refused token is replaced once, and then reported.
    assert_ne!(run(&["validate", "--connect"]).await.code, 0);
    assert_eq!([shop.requests("/token").len(), shop.requests("/refusing").len()], [2, 2]);

    let imported = run(&["import", "monstache", "m.toml"]).await.success();
    assert!(
        imported.stderr.contains("AWS_ACCESS_KEY_ID") && !imported.stdout.contains("hunter2"),
        "{}",
        imported.stdout
    );
    folder.write("opgate.yaml", &imported.stdout);
    run(&["validate", "--connect"]).await.success();
    let request = shop.requests("/search").remove(0);
    let authorization = request.header("authorization").unwrap();
    assert!(
        authorization.starts_with("AWS4-HMAC-SHA256 Credential=AKIA/") && authorization.contains("/eu-north-1/es/")
    );
}
