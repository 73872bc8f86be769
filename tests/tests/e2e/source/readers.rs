//! The oplog reader against the change stream, on the server that `OPGATE_TEST_MONGO_URI` names.

use bson::doc;
use opgate_config::{Documents, Read};
use opgate_event::{DocBuilder, Event, EventId, Op};
use opgate_mongo::{Change, Changes, Position, Watch};
use opgate_tests::Mongo;

use super::workload::Workload;

/// Everything up to the drop of the database.
async fn read(mongo: &opgate_mongo::Mongo, watch: &Watch, read: Read, from: &Position) -> Vec<Change> {
    let from = from.to_string().parse().unwrap();
    let mut changes = Changes::open(mongo, Watch { read, ..watch.clone() }, Some(from)).await.unwrap();
    let mut all = Vec::<Change>::new();
    let reading = async {
        while all.last().is_none_or(|last| last.event.op != Op::DropDatabase) {
            all.extend(changes.next().await.unwrap().changes);
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(90), reading).await.expect("the drop of the database");
    all
}

fn assert_same(left: &[Event], right: &[Event]) {
    for (place, (left, right)) in left.iter().zip(right).enumerate() {
        assert!(left == right, "event {place} differs:\n{:.1500}\n{:.1500}", format!("{left:?}"), format!("{right:?}"));
    }
    assert_eq!(left.len(), right.len());
}

fn events(changes: &[Change]) -> Vec<Event> {
    changes.iter().map(|change| change.event.clone()).collect()
}

/// Without its id, and what the change streams of this major version lack.
fn common_part(mut event: Event, version: i32) -> Event {
    if version < 6 {
        event.time = 0;
    }
    if let Some(changes) = event.changes.as_mut().filter(|_| version < 7) {
        let kept = changes.value().fields().filter(|(name, _)| *name != b"disambiguatedPaths");
        *changes = kept.fold(DocBuilder::new(), |rest, (name, value)| rest.with(name, value)).finish().into();
    }
    Event { id: EventId(0), ..event }
}

/// `OPGATE_TEST_SEED` picks other operations.
#[tokio::test]
async fn both_readers_give_the_same_events_from_any_position() {
    let seed = std::env::var("OPGATE_TEST_SEED").map_or(6, |seed| seed.parse().unwrap());
    let server = Mongo::shared().await;
    let (db, mongo) = (server.database(), opgate_mongo::connect(server.uri()).await.unwrap());
    let version = server.admin(doc! {"buildInfo": 1}).await.get_array("versionArray").unwrap()[0].as_i32().unwrap();
    let start = Position::after(mongo.deployment().await.unwrap().time);
    Workload::new(db.clone(), seed).await.run(400).await;

    let mut watch = Watch { documents: Documents::None, ..Watch::new("shop", vec![db.name().parse().unwrap()]) };
    if version < 6 {
        // Its change streams report no other collection events.
        watch.ops.retain(|op| op.is_document() || matches!(op, Op::Drop | Op::Rename | Op::DropDatabase));
    }
    let comparable = |changes: &[Change]| -> Vec<Event> {
        changes.iter().map(|change| common_part(change.event.clone(), version)).collect()
    };
    let readers = [Read::ChangeStream, Read::Oplog];
    let all = [read(&mongo, &watch, readers[0], &start).await, read(&mongo, &watch, readers[1], &start).await];
    assert_same(&comparable(&all[0]), &comparable(&all[1]));
    for op in watch.ops.iter().filter(|op| **op != Op::Read) {
        assert!(all[0].iter().any(|change| change.event.op == *op), "the workload made no {op}");
    }

    assert!(all[0].iter().all(|change| change.event.ordinal > 0));
    let count = all[0].len();
    let in_long_transaction = all[0].iter().position(|change| change.event.size() > 1 << 20).unwrap();
    for (own, changes) in all.iter().enumerate() {
        let ids: std::collections::HashSet<_> = changes.iter().map(|change| change.event.id).collect();
        assert_eq!(ids.len(), count);
        for place in [in_long_transaction, fastrand::Rng::with_seed(seed).usize(count * 3 / 4..count - 1)] {
            let position = &changes[place].position;
            let rest = read(&mongo, &watch, readers[own], position).await;
            assert_same(&events(&rest), &events(&changes[place + 1..]));
            let other = read(&mongo, &watch, readers[1 - own], position).await;
            assert_same(&comparable(&other), &comparable(&rest));
        }
    }

    // The filters that MongoDB applies for a narrower watch leave out nothing that it covers.
    watch.namespaces = ["a", "b.*"].map(|name| format!("{}.{name}", db.name()).parse().unwrap()).into();
    watch.ops = vec![Op::Update, Op::Delete, Op::Drop, Op::DropDatabase];
    let is_covered =
        |event: &Event| watch.ops.contains(&event.op) && ["a", "b.c", ""].contains(&&*event.namespace.collection);
    let expected: Vec<Event> = comparable(&all[0]).into_iter().filter(is_covered).collect();
    for reader in readers {
        assert_same(&comparable(&read(&mongo, &watch, reader, &start).await), &expected);
    }
}
