//! What `unwind` makes of events, and that a route's config is checked for it.

use std::sync::Arc;

use bson::{RawDocumentBuf, rawdoc};
use opgate_config::{ConfigSource, Plan};
use opgate_event::{
    Doc, Event, EventId, Namespace, Op,
    json::{self, Format},
};

use crate::{Chain, Processed};

pub const UNWIND: &str = "unwind: {path: variants, as: variant, id: '{document.variant.sku}'}";

/// The route has a webhook and then an index.
pub fn plan(steps: &str) -> Result<Plan, String> {
    let config = format!(
        "sources: {{s: {{uri: 'mongodb://localhost'}}}}\nroutes: [{{name: r, match: {{namespace: shop.products}}, \
         steps: [{steps}], sinks: [{{rest: {{url: 'http://localhost'}}}}, {{elastic: {{url: 'http://localhost'}}}}]}}]"
    );
    Plan::check(&ConfigSource::from_text("opgate.yaml", config)).map_err(|problems| problems.to_string())
}

pub fn event(version: u64, op: Op, id: i32, document: Option<RawDocumentBuf>) -> Event {
    let namespace = Namespace { source: "s".into(), db: "shop".into(), collection: "products".into() };
    let (key, document) = (Some(rawdoc! {"_id": id}.into()), document.map(Doc::from));
    let ordinal = u32::from(op != Op::Read);
    Event { key, document, version, ordinal, ..Event::new(EventId(version.into()), op, Arc::new(namespace)) }
}

fn product(skus: &[&str]) -> Option<RawDocumentBuf> {
    let variants: bson::RawArrayBuf = skus.iter().map(|sku| rawdoc! {"sku": *sku}).collect();
    Some(rawdoc! {"_id": 1, "variants": variants})
}

fn chain(steps: &str) -> Chain {
    Chain::offline(&plan(steps).unwrap().routes[0])
}

fn shown(document: &Option<Doc>) -> String {
    json::to_string(document.as_ref().unwrap().value(), Format::Plain).replace('"', "")
}

/// Each result that goes somewhere: its op, its `_id` and its sinks, or the cause of its failure.
async fn summary(chain: &Chain, event: Event) -> Vec<String> {
    let line = |Processed { event, sinks, failure }: Processed| match failure {
        Some(failure) => Some(failure.fault().cause().to_owned()),
        None if sinks.is_empty() => None,
        None => Some(format!("{} {} {sinks:?}", event.op, opgate_event::text(event.document_id()?))),
    };
    chain.run(vec![event]).await.into_iter().filter_map(line).collect()
}

#[tokio::test]
async fn an_item_takes_the_place_of_the_array_in_every_part_of_the_event() {
    let chain = chain("unwind: {path: a.list, as: b.item, id: '{document._id}-{document.b.item.n}', parent_id: of}");
    let update = Event {
        before: Some(rawdoc! {"_id": 1, "a": {"list": [{"n": 2, "cost": 5}]}}.into()),
        changes: Some(
            rawdoc! {
                "updated": {"a": {"list": [{"n": 3}], "x": 1}, "a.list.0.cost": 6, "a.lists": 1},
                "removed": ["a.list.1.cost", "old"], "truncated": [{"field": "a.list", "newSize": 2}],
            }
            .into(),
        ),
        ..event(1, Op::Update, 1, Some(rawdoc! {"_id": 1, "a": {"list": [{"n": 2}, {"n": 3}], "x": 1}, "b": {"y": 1}}))
    };
    let results = chain.run(vec![update.clone()]).await;
    let [first, second] = [&results[0].event, &results[1].event];
    assert_eq!(shown(&first.document), "{_id:1-2,a:{x:1},b:{y:1,item:{n:2}},of:1}");
    assert_eq!(shown(&first.before), "{_id:1-2,a:{},b:{item:{n:2,cost:5}},of:1}");
    assert_eq!(shown(&first.changes), "{updated:{a:{x:1},a.lists:1,b.item:{n:2}},removed:[old],truncated:[]}");
    assert_eq!([shown(&first.key), shown(&first.details)], ["{_id:1-2}", "{parent:{_id:1}}"]);
    assert!(second.before.is_none() && second.id != first.id && first.source_key() == update.key);
    assert_eq!(chain.run(vec![update]).await[0].event.id, first.id);
}

#[tokio::test]
async fn items_that_go_are_deleted_in_every_sink_and_again_in_a_repeat() {
    let chain = chain(UNWIND);
    let events = [
        (event(1, Op::Insert, 1, product(&["a", "b"])), &["insert a [0, 1]", "insert b [0, 1]"][..]),
        (event(2, Op::Update, 1, product(&["b"])), &["delete a [0, 1]", "update b [0, 1]"]),
        (event(3, Op::Update, 1, None), &[]),
        (Event { excluded: true, ..event(4, Op::Update, 1, product(&["b"])) }, &["delete b [0, 1]"]),
        (event(5, Op::Replace, 1, product(&[])), &[]),
        (event(6, Op::Replace, 1, Some(rawdoc! {"_id": 1, "variants": {"sku": "a"}})), &["replace a [0, 1]"]),
        (event(7, Op::Delete, 1, None), &["delete a [0, 1]"]),
    ];
    for (event, expected) in events.iter().chain(&events) {
        assert_eq!(summary(&chain, event.clone()).await, *expected, "version {}", event.version);
    }
}

#[tokio::test]
async fn a_repeat_whose_document_is_gone_sends_its_deletes_again() {
    let chain = chain(UNWIND);
    summary(&chain, event(1, Op::Insert, 1, product(&["a", "b"]))).await;
    summary(&chain, event(2, Op::Update, 1, product(&["b"]))).await;
    assert_eq!(summary(&chain, event(2, Op::Update, 1, None)).await, ["delete a [0, 1]"]);
    assert_eq!(summary(&chain, event(3, Op::Delete, 1, None)).await, ["delete b [0, 1]"]);
}

/// A receiver that has seen the delete's id would skip the delete that follows the item.
#[tokio::test]
async fn a_repeat_does_not_delete_an_item_that_came_after_it() {
    let chain = chain(UNWIND);
    let first = event(1, Op::Update, 1, product(&[]));
    summary(&chain, first.clone()).await;
    summary(&chain, Event { id: EventId(2), ordinal: 2, ..event(1, Op::Update, 1, product(&["a"])) }).await;
    summary(&chain, Event { id: EventId(3), ..event(1, Op::Read, 1, product(&[])) }).await;
    assert!(summary(&chain, first).await.is_empty());
}

#[tokio::test]
async fn a_scan_leaves_a_mirrors_removals_to_its_sweep() {
    let chain = chain(UNWIND);
    summary(&chain, event(1, Op::Insert, 1, product(&["a"]))).await;
    assert_eq!(summary(&chain, event(2, Op::Read, 1, product(&[]))).await, ["read a [1]", "delete a [0]"]);
    assert_eq!(summary(&chain, event(3, Op::Update, 1, product(&[]))).await, ["delete a [0, 1]"]);
    assert!(summary(&chain, event(4, Op::Update, 1, product(&[]))).await.is_empty());
}

#[tokio::test]
async fn a_pre_image_stands_for_a_missing_record() {
    let delete = Event { before: product(&["a"]).map(Doc::from), ..event(1, Op::Delete, 1, None) };
    assert_eq!(summary(&chain(UNWIND), delete).await, ["delete a [0, 1]"]);
}

#[tokio::test]
async fn a_bad_parent_is_a_dead_letter_and_keeps_its_items() {
    let chain = chain(UNWIND);
    summary(&chain, event(1, Op::Insert, 1, product(&["a"]))).await;
    let many = Vec::from_iter((0..10_001).map(|n| n.to_string()));
    for (document, cause) in [
        (product(&["b", "c", "b"]), "items 0 and 2 of `variants` have the same id"),
        (Some(rawdoc! {"_id": 1, "variants": [{"sku": "b"}, {}]}), "cannot fill in `id` for item 1"),
        (product(&Vec::from_iter(many.iter().map(String::as_str))), "more than 10000 items"),
    ] {
        let results = summary(&chain, event(2, Op::Update, 1, document)).await;
        assert!(results.len() == 1 && results[0].contains(cause), "{results:?}");
    }
    assert_eq!(summary(&chain, event(3, Op::Delete, 1, None)).await, ["delete a [0, 1]"]);
}

#[test]
fn a_config_that_cannot_work_is_refused() {
    for (steps, problem) in [
        (format!("{UNWIND}, {UNWIND}"), "only one `unwind`"),
        (format!("transform: {{script: 'e => e'}}, {UNWIND}"), "follows a `transform`"),
        (format!("{UNWIND}, full_document"), "cannot follow `unwind`"),
        ("unwind: {path: v, id: '{key._id}'}".into(), "the same for all items"),
        ("unwind: {path: v, id: '{document.v}{time}'}".into(), "would differ by event"),
        ("unwind: {path: v, as: _id, id: '{document._id}'}".into(), "cannot be in `_id`"),
    ] {
        let found = plan(&steps).unwrap_err();
        assert!(found.contains(problem), "{found}");
    }
}
