//! Applies a batch of events, or one collection event, to a sink's stored state.

use std::time::{Duration, Instant};

use bson::{DateTime, Document, RawDocumentBuf, doc, rawdoc};
use opgate_bus::{Failure, Outcome};
use opgate_config::{Count, Stats};
use opgate_event::{Event, Op, Purpose};
use opgate_mongo::{
    exactly_once::is_contention,
    state,
    statistics::{Store, utc_offset},
};

use crate::{
    batch_counts::BatchCounts,
    head::{Head, SourceName},
    ledger::{self, Entry},
    measure::{self, Effect},
    member::{self, Counted, Key, Member, Members, Order},
    transaction::{Attempt, MEMBERS, Session, TransactionError},
};

/// How often a batch is tried while another writer holds the head, before that is reported.
const ATTEMPTS: u32 = 4;
const SWEPT_AT_ONCE: usize = 2000;
const EXPIRE_EVERY: Duration = Duration::from_secs(600);

pub struct Counter {
    session: Session,
    source: SourceName,
    options: Stats,
    /// Whether updates come without a document, so that a document's new bucket is computed from the changes.
    by_changes: bool,
    /// Whether the documents are the items of `unwind`.
    counts_items: bool,
    /// In milliseconds.
    sizes: Vec<i64>,
    /// When expired counts were last deleted.
    expired_at: Instant,
}

impl Counter {
    pub async fn open(
        store: Store,
        source: SourceName,
        options: Stats,
        by_changes: bool,
        counts_items: bool,
    ) -> opgate_mongo::Result<Self> {
        let sizes = options.sizes.iter().map(|size| size.as_millis().try_into().unwrap_or(i64::MAX)).collect();
        store.expire().await?;
        Ok(Self {
            session: Session::open(store).await?,
            source,
            options,
            by_changes,
            counts_items,
            sizes,
            expired_at: Instant::now(),
        })
    }

    /// Safe to repeat after any error, even one that leaves it unknown whether the transaction was committed.
    pub async fn count(&mut self, events: &[Event]) -> opgate_mongo::Result<Vec<Outcome>> {
        if self.expired_at.elapsed() >= EXPIRE_EVERY {
            // A batch that was cancelled leaves its transaction open, and the delete would wait for that.
            self.session.abort().await;
            self.session.store.expire().await?;
            self.expired_at = Instant::now();
        }
        let effects: Vec<_> =
            events.iter().map(|event| measure::effect(&self.options, self.by_changes, event)).collect();
        for attempt in 1.. {
            let result = match events {
                [event] if !event.op.is_document() => self.collection_event(event).await,
                _ => self.batch(events, &effects).await,
            };
            let Err(failure) = result else { break };
            self.session.abort().await;
            match &failure {
                TransactionError::Driver(error) if attempt < ATTEMPTS && is_contention(error) => {
                    self.session.displace_others().await?;
                    tokio::time::sleep(Duration::from_millis(20) * attempt).await;
                }
                _ => return Err(failure.into()),
            }
        }
        let outcome = |effect| match effect {
            Effect::None => Outcome::Skipped,
            Effect::Place(_) | Effect::Move(_) | Effect::Remove => Outcome::Done,
            Effect::Reject(fault) => Outcome::Failed(Failure::DeadLetter(fault)),
        };
        Ok(effects.into_iter().map(outcome).collect())
    }

    async fn batch(&mut self, events: &[Event], effects: &[Effect]) -> Attempt<()> {
        let mut work: Vec<_> =
            events.iter().zip(effects).filter(|(_, effect)| !matches!(effect, Effect::None)).collect();
        if work.is_empty() {
            return Ok(());
        }
        let mut head = Head::take(&mut self.session, &self.source).await?;
        // Only an event that adds to a count needs a ledger entry. Setting a document's bucket is idempotent.
        let mirrors = self.mirrors();
        let adds = |event: &Event| !mirrors && event.op != Op::Read;
        let changes = work.iter().filter(|(event, _)| adds(event));
        let entries: Vec<_> =
            changes.map(|(event, effect)| Entry::of(event, matches!(effect, Effect::Reject(_)))).collect();
        let mut is_new = ledger::enter(&mut self.session, &mut head.coverage, &entries).await?.into_iter();
        work.retain(|(event, _)| !adds(event) || is_new.next() == Some(true));

        let has_members = mirrors || !self.options.keep.is_empty();
        let key = |event: &Event| has_members.then(|| state::Key::of(event).map(state::Key::into_bytes))?;
        let keys: Vec<_> = work.iter().map(|(event, _)| key(event)).collect();
        let mut members = Members::load(&mut self.session, keys.iter().flatten(), self.by_changes && mirrors).await?;
        let mut batch_counts = BatchCounts::default();
        for ((event, effect), key) in work.into_iter().zip(&keys) {
            if let Effect::Place(placement) = effect
                && adds(event)
            {
                let utc_offset = utc_offset(&self.options.zone, placement.time);
                batch_counts.add(placement.time, utc_offset, &placement.group, &self.sizes, &placement.totals);
            }
            if let Some(key) = key
                && let Some(member) = self.successor(members.get(key), event, effect, &head)
            {
                members.set(key, member, &mut batch_counts);
            }
        }
        members.save(&mut self.session).await?;
        batch_counts.save(&mut self.session).await?;
        let floor = head.coverage.raise_floor(DateTime::now().timestamp_millis());
        head.commit(&mut self.session).await?;
        if floor.is_some() {
            ledger::prune(&self.session, head.coverage).await?;
        }
        Ok(())
    }

    /// The document's record after the event. None if the event does not change it.
    fn successor(&self, old: Option<&Member>, event: &Event, effect: &Effect, head: &Head) -> Option<Member> {
        // A scan reads documents as they are now, but gives them the version of the stream, which may have gone back.
        let scan_start = head.scan_start(job(event)).filter(|_| event.op == Op::Read);
        let is_newer =
            |old: &Member| Order::of(event).is_before(old.order) && scan_start.is_none_or(|start| old.stamp >= start);
        let (order, stamp) = (old.map_or(Order::of(event), |old| old.order.max(Order::of(event))), head.sequence);
        let counted = |time, group, totals| {
            let utc_offset = utc_offset(&self.options.zone, time);
            self.mirrors().then(|| Counted { group, sizes: self.sizes.clone(), utc_offset, totals })
        };
        // A repeated update is looked up again, so it can be the first to lack an item, and no later change repeats its
        // delete. The record goes back to that point, and the later changes, which are repeated too, apply again.
        let goes_back = self.counts_items && event.op == Op::Delete && !event.replayed;
        match effect {
            Effect::Remove if goes_back && old.is_some() => Some(Member::gone(Order::of(event), stamp)),
            _ if old.is_some_and(is_newer) => None,
            Effect::Place(placement) if self.mirrors() || placement.kept.is_some() => {
                // With no time field, a document counts at the time of its last change. A read is not a change.
                let stays = |old: &&Member| event.op == Op::Read && self.options.time.is_none() && old.time != 0;
                let time = old.filter(stays).map_or(placement.time, |old| old.time);
                Some(Member {
                    order,
                    stamp,
                    time,
                    counted: counted(time, placement.group.clone(), placement.totals.clone()),
                    kept: placement.kept.clone(),
                })
            }
            Effect::Move(movement) => {
                let before = old.and_then(|old| Some((old.time, &*old.counted.as_ref()?.group)));
                let (time, group) = movement.apply(&self.options, before)?;
                let totals = movement.totals(&self.options, old.and_then(|old| Some(&old.counted.as_ref()?.totals)));
                Some(Member {
                    order,
                    stamp,
                    time,
                    counted: counted(time, group, totals),
                    kept: old.and_then(|old| old.kept.clone()),
                })
            }
            Effect::Remove if old.is_some() => Some(Member::gone(order, stamp)),
            Effect::Reject(_) if self.mirrors() => Some(Member::gone(order, stamp)),
            _ => None,
        }
    }

    /// Removes the documents of a collection that is gone, or those that a whole scan did not come across.
    async fn collection_event(&mut self, event: &Event) -> Attempt<()> {
        let Some(scope) = scope(event).filter(|_| self.mirrors() && event.purpose() == Purpose::Deliver) else {
            return Ok(());
        };
        let (job, entry, order) = (job(event), [Entry::of(event, false)], Order::of(event));
        let mut head = Head::take(&mut self.session, &self.source).await?;
        let sweep = match event.op {
            Op::ScanStarted => {
                head.start_scan(job);
                return head.commit(&mut self.session).await;
            }
            Op::ScanFinished => head.scan_start(job).map(|start| (start, i64::MAX)),
            _ => {
                // A repeated drop keeps what was counted after it, such as the reads at its own version.
                let is_new = ledger::enter(&mut self.session, &mut head.coverage, &entry).await?[0];
                Some((head.sequence, order.version - i64::from(!is_new)))
            }
        };
        // Abort, because this only read the state. The event is recorded once the sweep is complete.
        self.session.abort().await;
        let Some((before, newest)) = sweep else { return Ok(()) };
        self.sweep(scope, before, newest, order).await?;
        let mut head = Head::take(&mut self.session, &self.source).await?;
        match event.op {
            Op::ScanFinished => head.finish_scan(job),
            _ => drop(ledger::enter(&mut self.session, &mut head.coverage, &entry).await?),
        }
        head.commit(&mut self.session).await
    }

    /// Removes the members in `scope` that were last written before the sequence `before`, and whose version is at most
    /// `newest`. Each `SWEPT_AT_ONCE` members take one transaction.
    async fn sweep(&mut self, mut scope: Document, before: i64, newest: i64, order: Order) -> Attempt<()> {
        scope.extend(doc! {"stamp": {"$lt": before}, "version": {"$lte": newest}, "counted": {"$exists": true}});
        let store = &self.session.store;
        let records = store.mongo.collection(&store.database, &store.collection(MEMBERS)).on_primary();
        let scope = RawDocumentBuf::try_from(&scope).map_err(opgate_mongo::Error::from)?;
        let stages = [rawdoc! {"$match": scope}, rawdoc! {"$project": {"_id": 1}}];
        let mut cursor = records.aggregate(&stages, SWEPT_AT_ONCE as u32).await?;
        loop {
            let Some(found) = cursor.next_batch().await?.filter(|found| !found.is_empty()) else { return Ok(()) };
            let keys = found.iter().map(|record| member::key(record.value())).collect::<Result<Vec<Key>, _>>()?;
            let head = Head::take(&mut self.session, &self.source).await?;
            let (mut members, mut batch_counts) =
                (Members::load(&mut self.session, keys.iter(), false).await?, BatchCounts::default());
            for key in &keys {
                // Check again inside the transaction, in case this process is a former owner that was paused.
                if let Some(old) = members.get(key).filter(|old| old.stamp < before) {
                    members.set(key, Member::gone(old.order.max(order), head.sequence), &mut batch_counts);
                }
            }
            members.save(&mut self.session).await?;
            batch_counts.save(&mut self.session).await?;
            head.commit(&mut self.session).await?;
        }
    }

    fn mirrors(&self) -> bool {
        self.options.count == Count::Documents
    }
}

/// The job of the scan that the event belongs to, or an empty string.
fn job(event: &Event) -> &str {
    event.recipients.as_ref().map_or("", |recipients| &recipients.job)
}

/// A filter for the records that a collection event concerns, if it concerns any.
fn scope(event: &Event) -> Option<Document> {
    let own = doc! {"db": &event.namespace.db, "collection": &event.namespace.collection};
    match event.op {
        Op::ScanStarted | Op::ScanFinished => Some(doc! {}),
        Op::Drop => Some(own),
        Op::DropDatabase => Some(doc! {"db": &event.namespace.db}),
        // A rename overwrites any collection that has the new name, and MongoDB reports no drop for it.
        Op::Rename => {
            let name = |path| event.details.as_ref()?.value().at(path)?.as_str().map(String::from);
            Some(doc! {"$or": [own, {"db": name("to.db"), "collection": name("to.collection")}]})
        }
        _ => None,
    }
}
