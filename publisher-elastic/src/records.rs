//! The records that a sink keeps on the bus, and the requests that it sends to its source.

use std::collections::BTreeMap;

use futures::{Stream, TryStreamExt, future, stream};
use opgate_bus::{Failure, Name, Request, Sweeps, UnitId};
use opgate_config::Route;
use opgate_event::{Event, Recipients};
use opgate_mongo::state::Key;
use opgate_proto::bus::{Cancel, IndexClaim, IndexClaims, IndexJobs, RebuildPhase, Reread, request::Action};

use crate::{items, sink::Sink};

const CLAIMS: &str = "index-claims ";
/// Keeps a request well under a NATS message.
const REQUEST_BYTES: usize = 64 << 10;

impl Sink {
    pub async fn jobs(&self) -> Result<IndexJobs, Failure> {
        Ok(self.bus.records().read(&IndexJobs::name(&self.route.id, &self.id)).await?)
    }

    /// `edit` runs again if someone else changed the record meanwhile.
    pub async fn update_jobs<T>(&self, edit: impl FnMut(&mut IndexJobs) -> T) -> Result<T, Failure> {
        Ok(self.bus.records().update(&IndexJobs::name(&self.route.id, &self.id), edit).await?)
    }

    pub async fn claims(&self, index: &str) -> Result<Vec<IndexClaim>, Failure> {
        Ok(self.index_record(index).await?.claims)
    }

    pub async fn index_record(&self, index: &str) -> Result<IndexClaims, Failure> {
        Ok(self.bus.records().read(&format!("{CLAIMS}{index}")).await?)
    }

    pub async fn update_index_record<T>(
        &self,
        index: &str,
        edit: impl FnMut(&mut IndexClaims) -> T,
    ) -> Result<T, Failure> {
        Ok(self.bus.records().update(&format!("{CLAIMS}{index}"), edit).await?)
    }

    pub fn sweeps(&self) -> Sweeps<'_> {
        self.bus.sweeps(&self.address)
    }

    /// Every index name that any sink has written to.
    pub async fn claimed_names(&self) -> Result<Vec<String>, Failure> {
        let names = self.bus.records().names(CLAIMS).await?;
        Ok(names.iter().filter_map(|name| name.strip_prefix(CLAIMS)).map(str::to_owned).collect())
    }

    /// The document events from `version` on that became dead letters anywhere in this sink's route. A parent
    /// that did not get through the steps is replaced by its items.
    pub fn dead_events(&self, version: u64) -> impl Stream<Item = Result<Event, Failure>> + '_ {
        let events = self.bus.dead_letters().events(&self.route.id).err_into();
        let events = events.try_filter(move |event| future::ready(event.op.is_document() && event.version >= version));
        let expanded = events.and_then(move |event| items::stand_ins(self, event));
        expanded.map_ok(|events| stream::iter(events.into_iter().map(Ok))).try_flatten()
    }

    /// Asks the tailer to send this sink the documents as they are now. The events come back with `note`.
    pub async fn reread(&self, keys: &[Key], note: &str) -> Result<(), Failure> {
        self.reread_for(&self.route, &self.id, keys, note).await
    }

    /// The same for any sink.
    pub async fn reread_for(&self, route: &Route, sink_id: &str, keys: &[Key], note: &str) -> Result<(), Failure> {
        let sinks = vec![format!("{}/{sink_id}", route.id)];
        let recipients = Recipients { sinks, note: note.to_owned(), ..Recipients::default() };
        let (keys, mut collections) = (items::stored_keys(self, route, keys).await?, BTreeMap::<_, Vec<_>>::new());
        for (db, collection, id) in keys.iter().filter_map(Key::parts) {
            collections.entry((db, collection)).or_default().push(id.as_bytes());
        }
        for ((db, collection), ids) in collections {
            let longest = ids.iter().map(|id| id.len()).max().unwrap_or(1);
            for ids in ids.chunks((REQUEST_BYTES / longest).max(1)) {
                let job = format!("reread-{:016x}", fastrand::u64(..));
                let recipients = Some(Recipients { job: job.clone(), ..recipients.clone() });
                let keys = ids.iter().map(|id| id.to_vec().into()).collect();
                let reread = Reread { recipients, db: db.into(), collection: collection.into(), keys };
                let request = Request { id: job, action: Some(Action::Reread(reread)) };
                self.bus.request(&UnitId::Source(Name::source_of(route)), request).await?;
            }
        }
        Ok(())
    }

    /// Asks for a backfill of this sink alone, if its route takes one.
    pub async fn rescan(&self) -> Result<(), Failure> {
        if !self.route.matcher.has_op(opgate_event::Op::Read) {
            return Ok(());
        }
        Ok(self.bus.request_rescan(&self.route, &self.address).await?)
    }

    /// Stops the scan of a reindex, unless another sink of the route still needs it.
    pub async fn release_scan(&self, job: &str) -> Result<(), Failure> {
        for sink in &self.route.sinks {
            let jobs: IndexJobs = self.bus.records().read(&IndexJobs::name(&self.route.id, &sink.id)).await?;
            if jobs.rebuild.is_some_and(|rebuild| rebuild.job == job && rebuild.phase() <= RebuildPhase::Switching) {
                return Ok(());
            }
        }
        let request =
            Request { id: format!("cancel-{job}"), action: Some(Action::Cancel(Cancel { job: job.to_owned() })) };
        Ok(self.bus.request(&UnitId::Source(Name::source_of(&self.route)), request).await?)
    }
}
