//! Finds a document's rivals: other documents that may have the same address in the index.
//!
//! `stateful` records show them within one sink. Beyond those, an `_id` of another type or in another collection that
//! feeds the index can have the same text, so the source is asked for each such `_id`.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{Arc, Once},
};

use bson::{RawBson, RawBsonRef, rawdoc};
use futures::TryStreamExt;
use opgate_bus::{Failure, Fault};
use opgate_config::{Deletes, Route, SinkKind};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Value, compare, text};
use opgate_mongo::state::Key;
use opgate_proto::bus::IndexClaim;

use super::copies::Copies;
use crate::{
    layout::{Address, Layout},
    locations::addresses_in,
    sink::Sink,
};

/// For each address, records give no more than this many. One living rival is enough to keep a copy.
const MAX_RECORDED: usize = 8;

#[derive(PartialEq)]
pub struct Rival<'s> {
    pub route: &'s Route,
    pub sink_id: String,
    pub key: Key,
}

/// A document, and an address that it takes or leaves.
pub type Subject<'a> = (&'a Event, &'a Address);

/// The rivals of each subject.
pub async fn find<'s>(
    sink: &'s Sink,
    copies: &Copies,
    subjects: &[Subject<'_>],
) -> Result<Vec<Vec<Rival<'s>>>, Failure> {
    let mut rivals = recorded(sink, copies, subjects).await?;
    let mut by_index = BTreeMap::<&str, Vec<usize>>::new();
    for (position, (_, address)) in subjects.iter().enumerate() {
        by_index.entry(&address.index).or_default().push(position);
    }
    for (index, positions) in by_index {
        for claim in sink.claims(index).await? {
            for (position, rival) in stored(sink, &claim, subjects, &positions).await? {
                if !rivals[position].contains(&rival) {
                    rivals[position].push(rival);
                }
            }
        }
    }
    Ok(rivals)
}

/// The rivals that the sink's own records show.
pub async fn recorded<'s>(
    sink: &'s Sink,
    copies: &Copies,
    subjects: &[Subject<'_>],
) -> Result<Vec<Vec<Rival<'s>>>, Failure> {
    let mut rivals: Vec<Vec<Rival<'s>>> = subjects.iter().map(|_| Vec::new()).collect();
    let Some(table) = sink.locations.as_ref().filter(|_| !subjects.is_empty()) else { return Ok(rivals) };
    let mut positions = HashMap::<&Address, Vec<usize>>::new();
    for (position, (_, address)) in subjects.iter().enumerate() {
        positions.entry(address).or_default().push(position);
    }
    let ids = positions.keys().map(|address| RawBsonRef::String(&address.id)).collect();
    let mut records = pin!(table.with_value("places.id", ids).await?);
    while let Some((key, record)) = records.try_next().await? {
        let is_covered = key.parts().is_some_and(|(db, collection, _)| sink.route.matcher.covers(db, collection));
        for address in addresses_in(&record.value).iter().filter(|at| is_covered && !copies.has_left(&key, at)) {
            for &position in positions.get(address).into_iter().flatten() {
                if Key::of(subjects[position].0).as_ref() != Some(&key) && rivals[position].len() < MAX_RECORDED {
                    rivals[position].push(Rival { route: &sink.route, sink_id: sink.id.clone(), key: key.clone() });
                }
            }
        }
    }
    Ok(rivals)
}

/// The rivals that exist in the claim's collection, for the subjects at `positions`.
async fn stored<'s>(
    sink: &'s Sink,
    claim: &IndexClaim,
    subjects: &[Subject<'_>],
    positions: &[usize],
) -> Result<Vec<(usize, Rival<'s>)>, Failure> {
    let Some((route, layout)) = mirror_of(sink, claim) else { return Ok(Vec::new()) };
    let (db, collection) = (claim.db.clone(), claim.collection.clone());
    let namespace = Arc::new(Namespace { source: route.source.clone(), db, collection });
    let (mut owners, mut keys) = (Vec::new(), Vec::new());
    for &position in positions {
        let (event, address) = subjects[position];
        let Some(own) = event.id_key() else { continue };
        let is_own_collection = route.source_id == sink.route.source_id
            && (&event.namespace.db, &event.namespace.collection) == (&claim.db, &claim.collection);
        for key in same_text(&own).into_iter().chain((!is_own_collection).then_some(own)) {
            let other = Event { key: Some(key.clone()), ..Event::new(EventId(0), Op::Read, namespace.clone()) };
            let may_share = match layout.address(&other) {
                Ok(theirs) if !layout.is_movable() => theirs.id == address.id && theirs.routing == address.routing,
                _ => layout.id(&other).is_ok_and(|id| id == address.id),
            };
            if may_share {
                owners.push(position);
                keys.push(key);
            }
        }
    }
    let Some(source) = sink.plan.source(&route.source).filter(|_| !keys.is_empty()) else { return Ok(Vec::new()) };
    let Ok(uri) = source.uri.resolve().inspect_err(|error| {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| tracing::warn!("cannot check whether two documents have one index id: {error}"));
    }) else {
        return Ok(Vec::new());
    };
    let mongo = opgate_mongo::connect(&uri).await.map_err(Fault::from)?;
    let ids = mongo.collection(&claim.db, &claim.collection).on_primary();
    let (ids, mut found) = (ids.through(vec![rawdoc! {"$project": {"_id": 1}}]), Vec::new());
    while found.len() < keys.len() {
        found.extend(ids.by_ids(&keys[found.len()..]).await.map_err(Fault::from)?);
    }
    let rival =
        |id: &Doc| Rival { route, sink_id: claim.sink.clone(), key: Key::new(&claim.db, &claim.collection, id) };
    Ok(owners.into_iter().zip(found).filter_map(|(position, ids)| Some((position, rival(ids.first()?)))).collect())
}

/// The claim's route and layout, if its sink still mirrors that collection in this cluster.
fn mirror_of<'s>(sink: &'s Sink, claim: &IndexClaim) -> Option<(&'s Route, Layout)> {
    let route = sink.plan.route_by_id(&claim.route)?;
    let SinkKind::Elastic(options) = &route.sink_by_id(&claim.sink)?.kind else { return None };
    let mirrors = options.deletes != Deletes::Ignore && route.matcher.covers(&claim.db, &claim.collection);
    Some((route, Layout::new(route, options).ok().filter(|_| mirrors && sink.shares_url(options))?))
}

/// The keys that MongoDB tells apart from `{_id: …}`, and whose `_id` has the same text.
fn same_text(key: &Doc) -> Vec<Doc> {
    fn id(key: &Doc) -> Value<'_> {
        key.value().get("_id").unwrap_or(Value::NULL)
    }
    let own = text(id(key));
    let forms = [
        Some(RawBson::String(own.clone())),
        own.parse().map(RawBson::Int64).or_else(|_| own.parse().map(RawBson::Double)).ok(),
        own.parse().map(RawBson::ObjectId).ok(),
        own.parse().map(RawBson::Boolean).ok(),
        bson::Uuid::parse_str(&own).map(|uuid| RawBson::Binary(bson::Binary::from_uuid(uuid))).ok(),
        bson::DateTime::parse_rfc3339_str(&own).map(RawBson::DateTime).ok(),
    ];
    let keys = forms.into_iter().flatten().map(|form| Doc::from(rawdoc! {"_id": form}));
    keys.filter(|other| compare(id(other), id(key)).is_ne() && text(id(other)) == own).collect()
}
