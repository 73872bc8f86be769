//! What is stored for each document: where it is counted, and the fields of `keep`.

use std::collections::HashMap;

use bson::{Binary, Bson, DateTime, RawArrayBuf, RawDocumentBuf, doc, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::{DocBuilder, Event, Payload, Value};
use opgate_mongo::statistics::{Amount, FORMAT, FORMAT_WITH_SUMS, Totals, check_format, damaged};

use crate::{
    batch_counts::BatchCounts,
    ledger,
    transaction::{Attempt, MEMBERS, Session},
};

/// The bytes of a [`opgate_mongo::state::Key`].
pub type Key = Vec<u8>;

/// With neither `counted` nor `kept` this is a tombstone, which stops a late event from restoring the document.
pub struct Member {
    /// The order of the newest event applied.
    pub order: Order,
    /// The head's sequence when it was written.
    pub stamp: i64,
    pub time: i64,
    pub counted: Option<Counted>,
    /// Loaded only with `with_kept`.
    pub kept: Option<RawDocumentBuf>,
}

/// An event's position among the changes of its document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    pub version: i64,
    /// As [`Event::ordinal`].
    ordinal: i64,
}

impl Order {
    pub fn of(event: &Event) -> Self {
        Self { version: ledger::version(event), ordinal: event.ordinal.into() }
    }

    /// Within one version, an event with no ordinal is taken to have come in order.
    pub fn is_before(self, other: Self) -> bool {
        if self.ordinal == 0 { self.version < other.version } else { self < other }
    }
}

/// The cells in which a document is counted. They are stored, so that the same cells are decremented later even if the
/// config has changed.
pub struct Counted {
    pub group: RawDocumentBuf,
    pub sizes: Vec<i64>,
    pub utc_offset: i64,
    pub totals: Totals,
}

/// The members that a transaction works on.
#[derive(Default)]
pub struct Members {
    stored: HashMap<Key, Member>,
    changed: HashMap<Key, Member>,
}

impl Members {
    pub async fn load<'k>(
        session: &mut Session,
        keys: impl Iterator<Item = &'k Key>,
        with_kept: bool,
    ) -> Attempt<Self> {
        let mut members = Self::default();
        let ids: Vec<Bson> = keys.map(|key| id(key).into()).collect();
        if !ids.is_empty() {
            let read = |stored: Value| {
                check_format(stored)?;
                members.stored.insert(key(stored)?, Member::read(stored).ok_or_else(damaged)?);
                Ok(())
            };
            let projection = if with_kept {
                doc! {}
            } else {
                doc! {"fields": 0}
            };
            session.each(&session.store.collection(MEMBERS), doc! {"_id": {"$in": ids}}, projection, read).await?;
        }
        Ok(members)
    }

    pub fn get(&self, key: &Key) -> Option<&Member> {
        self.changed.get(key).or_else(|| self.stored.get(key))
    }

    /// Replaces a member, and moves the document's count to its new cells.
    pub fn set(&mut self, key: &Key, member: Member, batch_counts: &mut BatchCounts) {
        for (member, is_old) in [(self.get(key), true), (Some(&member), false)] {
            if let Some(Member { time, counted: Some(Counted { group, sizes, utc_offset, totals }), .. }) = member {
                batch_counts.add(
                    *time,
                    *utc_offset,
                    group,
                    sizes,
                    &if is_old { totals.negated() } else { totals.clone() },
                );
            }
        }
        self.changed.insert(key.clone(), member);
    }

    pub async fn save(self, session: &mut Session) -> Attempt<()> {
        let old = self.changed.keys().filter(|key| self.stored.contains_key(*key)).map(|key| id(key).into()).collect();
        let mut changed: Vec<_> = self.changed.into_iter().collect();
        // MongoDB inserts faster in the order of the index.
        changed.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let new = changed.into_iter().map(|(key, member)| member.write(&key)).collect();
        Ok(session.exchange(&session.store.collection(MEMBERS), old, new).await?)
    }
}

impl Member {
    pub fn gone(order: Order, stamp: i64) -> Self {
        Self { order, stamp, time: 0, counted: None, kept: None }
    }

    fn read(stored: Value) -> Option<Self> {
        let counted = |counted: Value| {
            let sizes = counted.get("sizes")?.items().map(Value::as_i64).collect::<Option<_>>()?;
            let sum = |(name, value): (&[u8], Value)| {
                Some((str::from_utf8(name).ok()?.into(), Amount::parse(&value.as_str()?)?))
            };
            let sums = counted.get("sums").into_iter().flat_map(Value::fields).map(sum).collect::<Option<_>>()?;
            Some(Counted {
                group: counted.get("group")?.as_document()?.to_owned(),
                sizes,
                utc_offset: counted.get("utc_offset").and_then(Value::as_i64).unwrap_or(0),
                totals: Totals { count: 1, sums },
            })
        };
        Some(Self {
            order: Order {
                version: stored.get("version")?.as_i64()?,
                ordinal: stored.get("ordinal").and_then(Value::as_i64).unwrap_or(0),
            },
            stamp: stored.get("stamp")?.as_i64()?,
            time: stored.get("time").and_then(Value::as_date).unwrap_or(0),
            counted: stored.get("counted").map_or(Some(None), |stored| counted(stored).map(Some))?,
            kept: stored.get("fields").and_then(Value::as_document).map(ToOwned::to_owned),
        })
    }

    fn write(self, key: &Key) -> RawDocumentBuf {
        let mut parts = key.splitn(3, |byte| *byte == 0);
        let mut name = || String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let has_sums = self.counted.as_ref().is_some_and(|it| it.utc_offset != 0 || !it.totals.sums.is_empty());
        let format = if has_sums { FORMAT_WITH_SUMS } else { FORMAT };
        let mut record = rawdoc! {
            "_id": id(key), "format": format, "version": self.order.version, "ordinal": self.order.ordinal,
            "stamp": self.stamp, "db": name(), "collection": name(),
        };
        if self.counted.is_none() && self.kept.is_none() {
            record.append(cstr!("expires"), ledger::expiry());
            return record;
        }
        record.append(cstr!("time"), DateTime::from_millis(self.time));
        if let Some(Counted { group, sizes, utc_offset, totals }) = self.counted {
            let mut counted = rawdoc! {"group": group, "sizes": RawArrayBuf::from_iter(sizes)};
            if has_sums {
                let mut sums = DocBuilder::new();
                for (name, amount) in &totals.sums {
                    sums.push(&**name, Payload::new(amount.to_string().as_str().into()).get());
                }
                counted.append(cstr!("sums"), sums.finish());
                counted.append(cstr!("utc_offset"), utc_offset);
            }
            record.append(cstr!("counted"), counted);
        }
        if let Some(kept) = &self.kept {
            let id = parts.next().and_then(|id| bson::RawDocument::from_bytes(id).ok());
            let mut fields = DocBuilder::with_capacity(kept.as_bytes().len() + key.len());
            let others = Value::from(&**kept).fields().filter(|(name, _)| *name != b"_id");
            for (name, value) in id.into_iter().flat_map(|id| Value::from(id).fields()).chain(others) {
                fields.push(name, value);
            }
            record.append(cstr!("fields"), fields.finish());
        }
        record
    }
}

pub fn key(stored: Value) -> opgate_mongo::Result<Key> {
    stored.get("_id").and_then(Value::as_binary).map(|(_, key)| key.to_vec()).ok_or_else(damaged)
}

fn id(key: &Key) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: key.clone() }
}
