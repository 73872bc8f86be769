//! Finds the rivals for an address: the documents that may account for the copy there.
//!
//! The records of every `stateful` sink of the index show them. Beyond those, an `_id` of another type or in another
//! collection can have the same text, and another route may select the same document, so the source is asked for each.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::{Arc, Once},
};

use bson::{RawBson, RawBsonRef, rawdoc};
use futures::TryStreamExt;
use opgate_bus::{Failure, Fault};
use opgate_config::{Deletes, Route, SinkKind, WriteMode};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Value, compare, text};
use opgate_mongo::state::Key;
use opgate_proto::bus::IndexClaim;

use super::copies::Copies;
use crate::{
    items,
    layout::{Address, Layout},
    locations::{self, addresses_in},
    sink::Sink,
};

/// For each address, a sink's records give no more than this many. One living rival is enough to keep a copy.
const MAX_RECORDED: usize = 8;

#[derive(PartialEq)]
pub struct Rival<'s> {
    pub route: &'s Route,
    pub sink_id: String,
    pub key: Key,
}

/// An address that a document takes or leaves, or that a sweep is about to empty.
pub struct Subject<'a> {
    /// None for a sweep.
    pub event: Option<&'a Event>,
    pub address: &'a Address,
    /// False if only recorded rivals count.
    pub asks_source: bool,
}

/// Some subjects in one index, each with its position among all.
type InIndex<'a> = Vec<(usize, &'a Subject<'a>)>;

impl Rival<'_> {
    /// Whether it is the event's own document, which another sink may write too.
    pub fn is_document_of(&self, sink: &Sink, event: &Event) -> bool {
        self.route.source_id == sink.route.source_id && Key::of(event).as_ref() == Some(&self.key)
    }
}

/// The rivals of each subject.
pub async fn find<'s>(
    sink: &'s Sink,
    copies: &Copies,
    subjects: &[Subject<'_>],
) -> Result<Vec<Vec<Rival<'s>>>, Failure> {
    let mut rivals: Vec<Vec<Rival<'s>>> = subjects.iter().map(|_| Vec::new()).collect();
    let mut by_index = BTreeMap::<&str, InIndex<'_>>::new();
    for (position, subject) in subjects.iter().enumerate() {
        by_index.entry(&subject.address.index).or_default().push((position, subject));
    }
    for (index, subjects) in by_index {
        let (mut found, mut stateful) = (Vec::new(), BTreeMap::new());
        if sink.locations.is_some() {
            stateful.insert((sink.route.id.clone(), sink.id.clone()), &sink.route);
        }
        for claim in sink.claims(index).await? {
            let Some((route, layout)) = mirror_of(sink, &claim) else { continue };
            found.extend(stored(sink, &claim, route, &layout, &subjects).await?);
            if layout.options.deletes == Deletes::Stateful {
                stateful.insert((claim.route, claim.sink), route);
            }
        }
        for ((_, sink_id), route) in stateful {
            found.extend(recorded(sink, route, &sink_id, copies, &subjects).await?);
        }
        for (position, rival) in found {
            if !rivals[position].contains(&rival) {
                rivals[position].push(rival);
            }
        }
    }
    Ok(rivals)
}

/// The rivals that the records of the sink `sink_id` show.
async fn recorded<'s>(
    sink: &Sink,
    route: &'s Route,
    sink_id: &str,
    copies: &Copies,
    subjects: &InIndex<'_>,
) -> Result<Vec<(usize, Rival<'s>)>, Failure> {
    let is_own = route.id == sink.route.id && sink_id == sink.id;
    // A sweep tells the sink's own living copies by their versions, which those of `write: update` do not show.
    let is_needed =
        |subject: &Subject<'_>| !is_own || subject.event.is_some() || sink.options().write == WriteMode::Update;
    let mut sought = HashMap::<&Address, Vec<(usize, Option<Key>)>>::new();
    for (position, subject) in subjects.iter().filter(|(_, subject)| is_needed(subject)) {
        let own_key = subject.event.filter(|_| is_own).and_then(Key::of);
        sought.entry(subject.address).or_default().push((*position, own_key));
    }
    let (mut rivals, mut counts) = (Vec::new(), HashMap::<usize, usize>::new());
    if sought.is_empty() {
        return Ok(rivals);
    }
    let table = locations::table(&sink.plan, route, sink_id).await?;
    let ids = sought.keys().map(|address| RawBsonRef::String(&address.id)).collect();
    let mut records = pin!(table.with_value("places.id", ids).await?);
    while let Some((key, record)) = records.try_next().await? {
        if !key.parts().is_some_and(|(db, collection, _)| route.matcher.covers(db, collection)) {
            continue;
        }
        for address in addresses_in(&record.value).iter().filter(|at| !(is_own && copies.has_left(&key, at))) {
            for (position, own_key) in sought.get(address).into_iter().flatten() {
                let count = counts.entry(*position).or_default();
                if own_key.as_ref() != Some(&key) && *count < MAX_RECORDED {
                    *count += 1;
                    rivals.push((*position, Rival { route, sink_id: sink_id.to_owned(), key: key.clone() }));
                }
            }
        }
    }
    Ok(rivals)
}

/// The rivals that exist in the claim's collection.
async fn stored<'s>(
    sink: &Sink,
    claim: &IndexClaim,
    route: &'s Route,
    layout: &Layout,
    subjects: &InIndex<'_>,
) -> Result<Vec<(usize, Rival<'s>)>, Failure> {
    let (db, collection) = (claim.db.clone(), claim.collection.clone());
    let namespace = Arc::new(Namespace { source: route.source.clone(), db, collection });
    let (mut owners, mut keys) = (Vec::new(), Vec::new());
    for (position, subject) in subjects.iter().filter(|(_, subject)| subject.asks_source) {
        let address = subject.address;
        for key in candidates(sink, claim, subject) {
            let other = Event { key: Some(key.clone()), ..Event::new(EventId(0), Op::Read, namespace.clone()) };
            let may_share = match layout.address(&other) {
                Ok(theirs) if !layout.is_movable() => theirs.id == address.id && theirs.routing == address.routing,
                _ => layout.id(&other).is_ok_and(|id| id == address.id),
            };
            if may_share {
                owners.push(*position);
                keys.push(key);
            }
        }
    }
    if route.unwinds() {
        let keys: Vec<_> = keys.iter().map(|id| Key::new(&claim.db, &claim.collection, id)).collect();
        let existing = items::existing(sink, route, &keys).await?;
        let found = owners.into_iter().zip(keys).filter(|(_, key)| existing.contains(key));
        return Ok(found
            .map(|(position, key)| (position, Rival { route, sink_id: claim.sink.clone(), key }))
            .collect());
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

/// The keys, each `{_id: …}`, that a rival in the claim's collection may have.
fn candidates(sink: &Sink, claim: &IndexClaim, subject: &Subject<'_>) -> Vec<Doc> {
    let Some(event) = subject.event else {
        // The scan before a sweep has read the sink's own collections.
        return if sink.made(claim) { Vec::new() } else { keys_with_text(&subject.address.id) };
    };
    let Some(own) = event.id_key() else { return Vec::new() };
    let mut keys = keys_with_text(&text(id_in(&own)));
    keys.retain(|other| compare(id_in(other), id_in(&own)).is_ne());
    let is_own_collection = (&event.namespace.db, &event.namespace.collection) == (&claim.db, &claim.collection);
    if !(sink.made(claim) && is_own_collection) {
        keys.push(own);
    }
    keys
}

/// The claim's route and layout, if its sink still mirrors that collection in this cluster.
fn mirror_of<'s>(sink: &'s Sink, claim: &IndexClaim) -> Option<(&'s Route, Layout)> {
    let route = sink.plan.route_by_id(&claim.route)?;
    let SinkKind::Elastic(options) = &route.sink_by_id(&claim.sink)?.kind else { return None };
    let mirrors = options.deletes != Deletes::Ignore && route.matcher.covers(&claim.db, &claim.collection);
    Some((route, Layout::new(route, options).ok().filter(|_| mirrors && sink.shares_url(options))?))
}

/// The keys whose `_id` has this text.
fn keys_with_text(wanted: &str) -> Vec<Doc> {
    let forms = [
        Some(RawBson::String(wanted.to_owned())),
        wanted.parse().map(RawBson::Int64).or_else(|_| wanted.parse().map(RawBson::Double)).ok(),
        wanted.parse().map(RawBson::ObjectId).ok(),
        wanted.parse().map(RawBson::Boolean).ok(),
        bson::Uuid::parse_str(wanted).map(|uuid| RawBson::Binary(bson::Binary::from_uuid(uuid))).ok(),
        bson::DateTime::parse_rfc3339_str(wanted).map(RawBson::DateTime).ok(),
    ];
    let keys = forms.into_iter().flatten().map(|form| Doc::from(rawdoc! {"_id": form}));
    keys.filter(|key| text(id_in(key)) == wanted).collect()
}

fn id_in(key: &Doc) -> Value<'_> {
    key.value().get("_id").unwrap_or(Value::NULL)
}
