//! What each sink gets after the steps, with no server.

use std::sync::Arc;

use bson::{RawDocumentBuf, rawdoc};
use opgate_config::{ConfigSource, Plan};
use opgate_event::{
    Event, EventId, Location, Namespace, Op, Purpose, Recipients,
    json::{self, Format},
};

use crate::{Chain, Processed};

const HOOK: usize = 0;
const INDEX: usize = 1;

fn event(op: Op, document: RawDocumentBuf) -> Event {
    let namespace = Namespace { source: "s".into(), db: "shop".into(), collection: "orders".into() };
    let document = (op.is_document() && op != Op::Delete).then(|| document.into());
    let key = op.is_document().then(|| rawdoc! {"_id": 1}.into());
    Event { key, document, ..Event::new(EventId(1), op, Arc::new(namespace)) }
}

fn addressed(event: Event, purpose: Purpose) -> Event {
    let recipients = Recipients { sinks: vec!["r/elastic".into()], purpose: purpose.into(), ..Recipients::default() };
    Event { recipients: Some(Arc::new(recipients)), ..event }
}

async fn run(steps: &str, event: Event) -> Processed {
    let config = format!(
        "sources: {{s: {{uri: 'mongodb://localhost'}}}}\nroutes: [{{name: r, match: {{namespace: 'shop.*', ops: all}}, \
         steps: [{steps}], sinks: [{{rest: {{url: 'http://localhost'}}}}, {{elastic: {{url: 'http://localhost'}}}}]}}]"
    );
    let plan = Plan::check(&ConfigSource::from_text("opgate.yaml", config)).unwrap();
    Chain::offline(&plan.routes[0]).run(vec![event]).await.remove(0)
}

/// `expected` is the sinks that get the event, whether it is excluded, and whether it is a dead letter.
async fn check(steps: &str, op: Op, expected: (&[usize], bool, bool)) {
    let Processed { event, sinks, failure } = run(steps, event(op, rawdoc! {"_id": 1})).await;
    assert_eq!((&sinks[..], event.excluded, failure.is_some()), expected, "{op} through {steps}");
}

#[tokio::test]
async fn what_is_turned_away_reaches_only_mirrors() {
    let null = "{transform: {script: 'e => null', ignore_null: true}}";
    for steps in ["{filter: {script: 'd => 0'}}", "{map: {script: 'd => false'}}", "{map: {script: 'd => null'}}", null]
    {
        let steps = format!("{steps}, {{transform: {{script: 'e => {{ throw 1 }}'}}}}");
        check(&steps, Op::Update, (&[INDEX], true, false)).await;
        check(&steps, Op::Insert, (&[], true, false)).await;
    }
    check(null, Op::Delete, (&[INDEX], true, false)).await;
    check(null, Op::Drop, (&[INDEX], true, false)).await;
    check(null, Op::Create, (&[], true, false)).await;
}

#[tokio::test]
async fn map_and_filter_see_only_documents_of_their_namespace() {
    check("{filter: {script: 'd => false'}}", Op::Delete, (&[HOOK, INDEX], false, false)).await;
    check("{map: {script: 'd => false', namespace: shop.items}}", Op::Insert, (&[HOOK, INDEX], false, false)).await;
    check("{map: {script: 'd => true'}}", Op::Insert, (&[HOOK, INDEX], false, false)).await;
}

#[tokio::test]
async fn a_failure_is_a_dead_letter_and_removes_nothing() {
    for step in ["map: {script: 'd => {}'}", "map: {script: 'd => [d]'}", "transform: {script: 'e => null'}"] {
        check(&format!("{{{step}}}"), Op::Update, (&[], false, true)).await;
    }
}

#[tokio::test]
async fn what_a_mirror_gets_of_a_failed_event_has_no_hidden_field() {
    let steps = "{map: {script: 'd => { throw 1 }'}}, {fields: {exclude: cost}}";
    let read = addressed(event(Op::Read, rawdoc! {"_id": 1, "cost": 2}), Purpose::Verify);
    let Processed { event, sinks, .. } = run(steps, read).await;
    assert_eq!((sinks, event.document), (vec![INDEX], Some(rawdoc! {"_id": 1}.into())));
}

#[tokio::test]
async fn a_mirror_gets_a_delete_that_a_script_fails_on() {
    let steps = "{transform: {script: 'e => e.document.total'}}";
    check(steps, Op::Delete, (&[INDEX], true, true)).await;
    let alone = run(steps, addressed(event(Op::Delete, rawdoc! {}), Purpose::Deliver)).await;
    assert!(alone.sinks == [INDEX] && alone.failure.is_none());
}

#[tokio::test]
async fn verifying_makes_no_dead_letter_and_a_marker_runs_no_script() {
    let steps = "{transform: {script: 'e => { throw 1 }'}}";
    let read = run(steps, addressed(event(Op::Read, rawdoc! {}), Purpose::Verify)).await;
    assert!(read.sinks == [INDEX] && read.failure.is_none() && read.event.location.unwrap().skip);
    check(steps, Op::ScanFinished, (&[INDEX], false, false)).await;
}

#[tokio::test]
async fn steps_feed_each_other() {
    let steps = "{map: {script: '(d, ns) => ({...d, ns, _meta_monstache: {index: `i${d._id}`, routing: 7, version: 3}})'}}, \
                 {transform: {script: 'e => e.document'}}, {transform: {script: 'e => [e.op, e.payload]'}}";
    let Processed { event, .. } = run(steps, event(Op::Insert, rawdoc! {"_id": 1})).await;
    assert_eq!(
        json::to_string(event.payload.unwrap().get(), Format::Plain),
        r#"["insert",{"_id":1,"ns":"shop.orders"}]"#
    );
    let expected =
        Location { index: Some("i1".into()), routing: Some("7".into()), version: Some(3), ..Location::default() };
    assert_eq!(*event.location.unwrap(), expected);
}
