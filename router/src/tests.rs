//! The rules of matching, as data. Events are written as a config's `tests` write them.

use std::sync::Arc;

use opgate_bus::{Forward, Target};
use opgate_config::{ConfigSource, Plan};
use opgate_event::{Event, Op, Purpose, Recipients};
use opgate_script::{FindError, Finder, Found, Search};

use crate::{Followed, Routes};

const MIRRORED: &str = "sinks: [{log: {}}, {elastic: {url: 'http://search'}}]";

/// A route on `shop.orders`, with a `log` sink unless `rest` names others.
fn route(name: &str, conditions: &str, rest: &str) -> String {
    let sinks = if rest.contains("sinks") { "" } else { "sinks: [{log: {}}]," };
    format!("{{name: {name}, match: {{namespace: shop.orders, {conditions}}}, {sinks} {rest}}}")
}

fn plan(routes: &[String], events: &[&str]) -> Plan {
    let test = |(at, event): (usize, &&str)| {
        let collection = if event.contains("collection") { "" } else { "collection: orders," };
        format!("{{name: t{at}, event: {{db: shop, {collection} version: '{}', op: {event}}}}}", at + 1)
    };
    let tests: Vec<_> = events.iter().enumerate().map(test).collect();
    let (routes, tests) = (routes.join(", "), tests.join(", "));
    let text = format!("sources: {{shop: {{uri: 'mongodb://db'}}}}\nroutes: [{routes}]\ntests: [{tests}]");
    Plan::check(&ConfigSource::from_text("test", text)).unwrap_or_else(|problems| panic!("{problems}"))
}

/// Where each event goes: `route/sink`, or `route` for its steps; after `-` if excluded, or `!` if a dead letter.
async fn decide(plan: &Plan, events: &[Event]) -> Vec<String> {
    decide_with(&Routes::new(plan, "shop", || Arc::new(Down)), plan, events, &mut Followed::default()).await
}

struct Down;

impl Finder for Down {
    fn aggregate(&self, _: Search) -> Found<'_> {
        Box::pin(async { Err(FindError::Outage("down".into())) })
    }
}

/// A deferred event has `?` before its queue.
async fn decide_with(routes: &Routes, plan: &Plan, events: &[Event], followed: &mut Followed) -> Vec<String> {
    let target = |(target, event): &(Target, Event)| {
        let name = match *target {
            Target::Steps { route } => plan.routes[route].name.clone(),
            Target::Sink { route, sink } => {
                format!("{}/{}", plan.routes[route].name, plan.routes[route].sinks[sink].name)
            }
        };
        format!("{}{}{name}", if event.deferred { "?" } else { "" }, if event.excluded { "-" } else { "" })
    };
    let summary = |Forward { to, rejected }: &Forward| {
        to.iter().map(target).chain(rejected.iter().map(|(route, _)| format!("!{route}"))).collect::<Vec<_>>().join(" ")
    };
    routes.decide(events, followed).await.unwrap().iter().map(summary).collect()
}

/// The events come in one batch, in order.
async fn check(routes: &[String], cases: &[(&str, &str)]) {
    let plan = plan(routes, &cases.iter().map(|case| case.0).collect::<Vec<_>>());
    let events: Vec<_> = plan.tests.iter().map(|test| test.event.clone()).collect();
    for (got, (event, expected)) in decide(&plan, &events).await.iter().zip(cases) {
        assert_eq!(got, expected, "{event}");
    }
}

#[tokio::test]
async fn every_condition_must_hold() {
    let conditions = "ops: [update], query: {paid: true}, ids: [7], changed: [paid], script: 'e => !e.document.test'";
    let cases = [
        ("update, document: {_id: 1, paid: true}, changes: {updated: {paid: true}}", "r/log"),
        ("update, document: {_id: 7}, changes: {removed: [paid]}", "r/log"),
        ("update, document: {_id: 1, paid: false}, changes: {updated: {paid: false}}", ""),
        ("update, document: {_id: 1, paid: true}, changes: {updated: {n: 1}}", ""),
        ("update, document: {_id: 1, paid: true, test: true}, changes: {updated: {paid: true}}", ""),
        ("insert, document: {_id: 1, paid: true}", ""),
        ("update, collection: other, document: {_id: 1, paid: true}, changes: {updated: {paid: true}}", ""),
    ];
    check(&[route("r", conditions, "")], &cases).await;
}

#[tokio::test]
async fn an_update_that_its_document_does_not_show_is_matched_on_its_changes() {
    let only_a_mirror = "sinks: [{elastic: {url: 'http://search'}}]";
    let routes = [
        route("gift", "query: {tags: gift}", ""),
        route("both", "query: {tags: gift, total: 1}", MIRRORED),
        route("index", "query: {tags: gift}", only_a_mirror),
    ];
    let cases = [
        ("update, key: {_id: 1}, changes: {updated: {tags: [gift]}}", "gift/log -both/elastic -index/elastic"),
        ("update, key: {_id: 1}, changes: {updated: {tags: [], total: 1}}", "-both/elastic -index/elastic"),
        ("update, document: {_id: 1}, changes: {updated: {tags.3: gift}}", "gift/log -both/elastic index/elastic"),
    ];
    check(&routes, &cases).await;
}

#[tokio::test]
async fn only_an_event_that_the_query_decided_is_stopped() {
    let routes = [route("first", "ops: [all], query: {paid: true}", "stop: true"), route("then", "ops: [all]", "")];
    let cases = [
        ("insert, document: {_id: 1, paid: true}", "first/log"),
        ("insert, document: {_id: 1}", "then/log"),
        ("delete, before: {_id: 1, paid: true}", "first/log"),
        ("delete, before: {_id: 1}", "then/log"),
        ("delete, key: {_id: 1}", "first/log then/log"),
        ("drop", "first/log then/log"),
    ];
    check(&routes, &cases).await;
}

#[tokio::test]
async fn a_mirror_gets_what_stops_matching_and_other_sinks_do_not() {
    let routes = [
        route("first", "ids: [9]", "stop: true"),
        route("r", "query: {listed: true}, changed: [name], script: 'e => !e.document?.hidden'", MIRRORED),
    ];
    let cases = [
        ("insert, document: {_id: 1, listed: true}", "r/log r/elastic"),
        ("insert, document: {_id: 1}", ""),
        ("read, document: {_id: 1}", "-r/elastic"),
        ("update, document: {_id: 1, listed: true}, changes: {updated: {n: 1}}", ""),
        ("update, document: {_id: 1}, changes: {removed: [listed]}", "-r/elastic"),
        ("update, document: {_id: 1, listed: true, hidden: 1}, changes: {updated: {hidden: 1}}", "-r/elastic"),
        ("replace, document: {_id: 9, listed: true}", "first/log -r/elastic"),
        ("delete, before: {_id: 1}", "-r/elastic"),
        ("drop", "-r/elastic"),
        ("rename, collection: staging, details: {to: {db: shop, collection: orders}}", "-r/elastic"),
        ("drop, collection: other", ""),
        ("create", ""),
    ];
    check(&routes, &cases).await;
}

#[tokio::test]
async fn a_followed_document_matches_up_to_its_delete() {
    let cases = [
        ("insert, document: {_id: 1, n: 0}", ""),
        ("update, document: {_id: 1, n: 1}", "r/log"),
        ("update, document: {_id: 1, n: 2}", "r/log"),
        ("update, document: {_id: 2, n: 2}", ""),
        ("update, key: {_id: 1}", "r/log"),
        ("delete, key: {_id: 2}", ""),
        ("delete, key: {_id: 1}", "r/log"),
        ("insert, document: {_id: 1, n: 0}", ""),
        ("update, document: {_id: 1, n: 2}", ""),
    ];
    check(&[route("r", "query: {n: 1}, follow: true", "")], &cases).await;
    check(&[route("r", "script: 'e => e.document?.n === 1', follow: true", "")], &cases).await;
}

#[tokio::test]
async fn a_script_that_throws_fails_its_own_route_and_spares_no_mirror_a_delete() {
    let routes = [route("r", "script: 'e => e.document.n'", &format!("stop: true, {MIRRORED}")), route("then", "", "")];
    check(&routes, &[("update, key: {_id: 1}", "then/log !r"), ("delete, key: {_id: 1}", "-r/elastic then/log !r")])
        .await;
}

#[tokio::test]
async fn a_search_that_reaches_its_limit_fails_its_own_route_and_removes_nothing() {
    let query = "query: {text: {$regex: '(*LIMIT_MATCH=99)^(a+)+$'}}";
    let routes = [route("r", query, &format!("stop: true, {MIRRORED}")), route("then", "", "")];
    let cases = [
        ("replace, document: {_id: 1, text: aaaaaaaaaaaaaaaab}", "then/log !r"),
        ("delete, before: {_id: 1, text: aaaaaaaaaaaaaaaab}", "-r/elastic then/log !r"),
    ];
    check(&routes, &cases).await;
}

#[tokio::test]
async fn recipients_limit_who_gets_an_event_but_not_who_stops_it() {
    let routes = [
        route("first", "ids: [9]", "stop: true"),
        route("failing", "script: 'e => e.no.such'", MIRRORED),
        route("r", "", MIRRORED),
        route("stepped", "", &format!("steps: [{{full_document: {{}}}}], {MIRRORED}")),
    ];
    let plan = plan(&routes, &["read, document: {_id: 1}", "read, document: {_id: 9}"]);
    let [read, stopped] = [0, 1].map(|at| plan.tests[at].event.clone());
    let marker = Event::new(read.id, Op::ScanStarted, Arc::default());
    let to = |sinks: &str, purpose: Purpose, event: &Event| {
        let sinks = sinks.split(' ').map(String::from).collect();
        let recipients = Recipients { sinks, purpose: purpose.into(), ..Recipients::default() };
        Event { recipients: Some(recipients.into()), ..event.clone() }
    };
    let events = [
        to("r/log stepped/log", Purpose::Deliver, &read),
        to("r/log r/elastic stepped/log", Purpose::Deliver, &stopped),
        to("failing/elastic r/log r/elastic stepped/elastic", Purpose::Deliver, &marker),
        to("failing/elastic", Purpose::Deliver, &read),
        to("failing/elastic", Purpose::Verify, &read),
    ];
    let expected = ["r/log stepped", "-r/elastic", "failing/elastic r/elastic stepped", "!failing", "failing/elastic"];
    assert_eq!(decide(&plan, &events).await, expected);
}

#[test]
fn of_a_hundred_routes_only_the_one_that_matches_is_tried() {
    let by_query = (0..50).map(|n| route(&format!("q{n}"), &format!("query: {{tenant: {n}}}"), ""));
    let by_name = (0..50).map(|n| route(&format!("n{n}"), "", "").replace("orders", &format!("c{n}")));
    let events = ["insert, document: {_id: 1, tenant: 7}", "insert, collection: c7, document: {_id: 1}"];
    let plan = plan(&by_query.chain(by_name).collect::<Vec<_>>(), &events);
    let routes = Routes::new(&plan, "shop", || Arc::new(Down));
    let events: Vec<_> = plan.tests.iter().map(|test| test.event.clone()).collect();
    assert_eq!(crate::route_index::RouteIndexCache::default().pairs(&routes.rules, &events), [(7, 0), (57, 1)]);
}

/// Each event comes alone to a new router that defers, and all share the state of `follow`.
async fn check_deferring(routes: &[String], cases: &[(&str, &str)]) {
    let (plan, mut followed) =
        (plan(routes, &cases.iter().map(|case| case.0).collect::<Vec<_>>()), Followed::default());
    for (test, (event, expected)) in plan.tests.iter().zip(cases) {
        let routes = Routes::new(&plan, "shop", || Arc::new(Down)).deferring();
        let got = decide_with(&routes, &plan, std::slice::from_ref(&test.event), &mut followed).await;
        assert_eq!(got, [*expected], "{event}");
    }
}

#[tokio::test]
async fn a_match_that_is_slow_or_fails_is_left_to_the_routes_next_queues() {
    let routes = [
        route("slow", "query: {n: 1}, timeout: 300ms, script: 'e => { for (;;); }'", MIRRORED),
        route("throws", "ops: [insert], script: 'e => e.no.such'", "steps: [{full_document: {}}]"),
        route("down", "ops: [insert], script: 'e => find({})'", ""),
        route("then", "", ""),
    ];
    let cases = [
        ("insert, document: {_id: 1, n: 1}", "?slow/log ?slow/elastic ?throws ?down/log then/log"),
        ("replace, document: {_id: 1, n: 2}", "-slow/elastic then/log"),
    ];
    check_deferring(&routes, &cases).await;
}

#[tokio::test]
async fn a_stop_that_a_later_route_depends_on_is_waited_for() {
    let script = "script: 'e => { for (const end = Date.now() + 100; Date.now() < end; ); return e.document.n.x }'";
    let routes = [route("first", script, "stop: true"), route("last", "script: 'e => { for (;;); }'", "stop: true")];
    let cases = [
        ("insert, document: {_id: 1, n: {x: true}}", "first/log"),
        ("insert, document: {_id: 1, n: {x: false}}", "?last/log"),
        ("insert, document: {_id: 1}", "?first/log ?last/log"),
    ];
    check_deferring(&routes, &cases).await;
}

#[tokio::test]
async fn a_deferred_event_takes_its_documents_later_ones_with_it_if_the_route_follows() {
    let routes = [
        route("first", "query: {stop: true}, ops: [replace]", "stop: true"),
        route("r", "query: {n: 1}, script: 'e => find({})', follow: true", ""),
    ];
    let cases = [
        ("insert, document: {_id: 1, n: 1}", "?r/log"),
        ("replace, document: {_id: 1, n: 2}", "?r/log"),
        ("replace, document: {_id: 1, stop: true}", "first/log ?-r/log"),
        ("replace, document: {_id: 2, n: 2}", ""),
    ];
    check_deferring(&routes, &cases).await;
}
