//! `opgate test`.

use opgate_tests::{Output, opgate, output, repository};

const ROUTES: &str = r#"
sources: {shop: {uri: "${UNSET_URI}"}}
routes:
  - name: paid
    match: {namespace: shop.orders, query: {status: paid}}
    steps: [{transform: {script: "e => ({order: e.key._id, net: e.document.sum.net})"}}]
    sinks:
      - rest: {url: "${UNSET_BASE}/orders/{document.region}", method: PUT}
      - elastic: {url: "${UNSET_SEARCH}"}
tests:
"#;

async fn run(config: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), config).unwrap();
    let mut command = opgate(&["test", "-c", "opgate.yaml"]);
    command.current_dir(&directory);
    output(command).await
}

fn case(name: &str, op: &str, fields: &str, expect: &str) -> String {
    let event = format!("{{op: {op}, db: shop, collection: orders, document: {{_id: 1, {fields}}}}}");
    format!("  - {{name: {name}, event: {event}, expect: {{{expect}}}}}\n")
}

#[tokio::test]
async fn tests_see_requests_writes_removals_and_dead_letters() {
    let sent = r#"paid/rest: [{url: "${UNSET_BASE}/orders/a%2Fb", method: PUT, body: {net: 2.0, order: 1}}],
        paid/elastic: [{index: shop.orders, id: "1"}]"#;
    let tests = [
        case("sent", "insert", "status: paid, region: a/b, sum: {net: 2}", sent),
        case("ignored", "insert", "status: new", ""),
        case("leaves", "update", "status: new", "paid/elastic: [{removed: true}]"),
        case(
            "throws",
            "insert",
            "status: paid",
            "paid/rest: [{dead_letter: true}], paid/elastic: [{dead_letter: net}]",
        ),
        case("lost", "insert", "status: paid, sum: {}", "paid/rest: [{dead_letter: region}], paid/elastic: [{}]"),
    ];
    let passed = run(&(ROUTES.to_owned() + &tests.concat())).await.success();
    assert!(passed.stdout.ends_with("5 passed, 0 failed\n"), "{passed:?}");
}

#[tokio::test]
async fn a_failing_test_shows_a_diff() {
    let fields = "status: paid, region: eu, sum: {net: 2}";
    let tests = [
        case("wrong", "insert", fields, "paid/rest: [{body: {order: 1, net: 3}}], paid/elastic: [{}]"),
        case("unlisted", "insert", fields, "paid/rest: [{}]"),
        case("hidden", "insert", "status: paid", "paid/rest: [{}], paid/elastic: [{}]"),
    ];
    let failed = run(&(ROUTES.to_owned() + &tests.concat())).await;
    let lines: Vec<_> = failed.stdout.lines().map(|line| line.replace(' ', "")).collect();
    for line in
        ["FAILEDwrong(opgate.yaml:11)", r#"-"net":3,"#, r#"+"net":2,"#, r#"+"index":"shop.orders""#, "0passed,3failed"]
    {
        assert!(lines.iter().any(|printed| printed == line), "no {line} in\n{}", failed.stdout);
    }
    assert_eq!((failed.code, run("routes: 1").await.code), (1, 2));
}

#[tokio::test]
async fn the_manuals_example_passes() {
    let page = std::fs::read_to_string(repository().join("docs/trying.md")).unwrap();
    let example = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(run(example).await.success().stdout.ends_with("2 passed, 0 failed\n"));
}
