//! `opgate test` and `opgate validate`, with no server.

use opgate_tests::{Opgate, Output, opgate, output};

const CONFIG: &str = r#"
sources: {shop: {uri: "${MONGO_URI}"}}
routes:
  - name: r
    match: {namespace: shop.orders}
    steps:
      - http: {url: "${API}/score/{key._id}", method: GET, as: risk, success: "r => r.body.ok"}
      - embed: {url: "${API}", model: m, text: "{document.name}", as: vector}
    sinks:
      - rest:
          url: "${API}/out"
          headers: {X-Score: "{document.risk.score}"}
          auth: {aws: {region: eu-north-1, service: lambda}}
          format: text
          body: "{document.vector.1}"
tests:
  - name: answered
    event: {op: insert, db: shop, collection: orders, document: {_id: 7, name: Cup}}
    answers: {risk: {url: "${API}/score/7", body: {ok: true, score: 3}}, vector: {body: [0.25, 0.5]}}
    expect: {r/rest: {headers: {x-score: 3}, body: "0.5"}}
  - name: refused
    event: {op: insert, db: shop, collection: orders, document: {_id: 7}}
    answers: {risk: {body: {ok: false}}}
    expect: {r/rest: {dead_letter: returned false}}
  - name: unanswered
    event: {op: insert, db: shop, collection: orders, document: {_id: 7}}
    expect: {r/rest: {dead_letter: "{document.risk.score}"}}
"#;

async fn test(config: &str) -> Output {
    let (folder, mut command) = (Opgate::new(config), opgate(&["test"]));
    command.current_dir(folder.directory());
    output(command).await
}

#[tokio::test]
async fn a_test_gives_the_steps_their_answers_and_each_mistake_is_named() {
    assert!(test(CONFIG).await.success().stdout.contains("3 passed"));
    for (old, new, said) in [
        ("x-score: 3", "x-score: 4", r#""x-score": "3""#),
        ("score/7", "score/8", "it asks for ${API}/score/7"),
        ("answers: {risk: {body", "answers: {rusk: {body", "`rusk`, which no step sets"),
        ("format: text", "format: form", "`body` must be a mapping"),
        ("format: text", "format: plain", "set `format: text`"),
        ("format: text", "format: text\n          batch: {max_events: 2}", "a batch is a JSON array"),
        ("body: \"{document.vector.1}\"", "body: {a: {document.name}}", "put the value in quotes"),
        ("method: GET,", "method: GET, body: {a: 1},", "GET and HEAD have no `body`"),
        ("auth: {aws", "auth: {bearer_file: f, aws", "exactly one kind"),
        ("{X-Score:", "{Authorization:", "together with an `Authorization` header"),
        ("r => r.body.ok", "r => {", "does not compile"),
        ("model: m,", "model: m, headers: {A: '{id}'},", "can have no placeholder"),
        ("text: \"{document.name}\"", "text: name", "needs a placeholder"),
    ] {
        let Output { code, stdout, stderr, .. } = test(&CONFIG.replacen(old, new, 1)).await;
        assert!(code != 0 && (stdout.clone() + &stderr).contains(said), "{new}:\n{stdout}{stderr}");
    }
}
