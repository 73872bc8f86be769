//! Removes the copies that a backfill did not come across, and those of a dropped collection.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use bytes::Bytes;
use futures::TryStreamExt;
use opgate_bus::{Authorship, Failure, Fault, Outcome, set_diff::Fingerprint};
use opgate_event::{Event, EventId, Namespace, Op, Value};
use opgate_mongo::exactly_once::ledger::version;
use opgate_proto::bus::IndexJobs;

use super::{
    Mirror,
    extras::{Address, Documents, Extras, Scope, file_fault, source_of},
    job_of,
    journal::{self, Edit, Scan},
};
use crate::{refusal::outage, statement::Statement};

const AT_ONCE: usize = 2000;

impl Mirror {
    pub(super) async fn start_scan(&self, marker: &Event) -> Result<(), Fault> {
        let job = job_of(marker).to_owned();
        // A repeated marker keeps the first start, because the reads that followed it may not be repeated.
        if self.writer.lock().await.position.state.scan.as_ref().is_none_or(|scan| scan.job != job) {
            let scan = Scan { job, sequence: 0, version: version(marker), scan_key: self.scan_key as i64 };
            self.edit(Edit::StartScan(scan)).await?;
        }
        self.bus.records().update(&self.jobs, |jobs: &mut IndexJobs| jobs.scanned_key = self.scan_key).await
    }

    pub(super) async fn finish_scan(&self, marker: &Event) -> Result<(), Fault> {
        let scan = self.writer.lock().await.position.state.scan.clone();
        let Some(scan) = scan.filter(|scan| scan.job == job_of(marker)) else { return Ok(()) };
        let sink = self.plan.name_of(&self.address);
        match self.scope(marker)? {
            Some(scope) if scan.scan_key == self.scan_key as i64 => {
                let count = self.sweep(&scope, &scan).await?;
                match self.bus.sweeps(&self.address).held(&self.plan).await? {
                    Some((_, problem)) => {
                        tracing::warn!(sink, count, fix = problem.fix, "holding the sweep after a backfill")
                    }
                    None => tracing::info!(sink, removed = count, "swept the mirror after a backfill"),
                }
            }
            Some(_) => tracing::warn!(sink, "not sweeping: the config changed during the backfill"),
            None => tracing::warn!(sink, "not sweeping: the sink's queue was full, and skipped events during the scan"),
        }
        self.edit(Edit::EndScan).await
    }

    async fn sweep(&self, scope: &Scope, scan: &Scan) -> Result<u64, Fault> {
        // A document that became a dead letter may well be selected.
        let (mut expected, mut has_letters) = (Documents::new().map_err(file_fault)?, false);
        let mut letters = pin!(self.bus.dead_letters().events(&self.route.id));
        while let Some(event) = letters.try_next().await? {
            let id = event.document_id().filter(|_| version(&event) >= scan.version);
            if let Some((id, target)) = id.zip(self.planner.template.render(&event).ok()) {
                expected.clear(Fingerprint(journal::hash(&target, id), 0)).map_err(file_fault)?;
                has_letters = true;
            }
        }
        let is_expected = |page: Value<'_>| {
            page.get("sequence").and_then(Value::as_i64) >= Some(scan.sequence) || self.is_of_missing(scope, page)
        };
        let mut extras = self.extras(&scope.targets, expected, is_expected).await?;
        // A parent's dead letter does not name its items.
        extras.is_uncertain = has_letters && self.route.unwinds();
        let count = self.propose(extras, |_| {}).await?;
        if !has_letters && self.bus.sweeps(&self.address).current().await?.is_empty() {
            // The scan has written every document of the sink's that is left.
            for (db, collection) in &scope.sources {
                let earlier =
                    rawdoc! {"db": db.as_str(), "collection": collection.as_str(), "sequence": {"$lt": scan.sequence}};
                self.delete_state(&self.journal_name, earlier).await?;
            }
        }
        Ok(count)
    }

    /// Stores the removal of the extras as a sweep, and carries out as much as is allowed. Returns their number.
    pub(super) async fn propose(
        &self,
        mut extras: Extras,
        mut note: impl FnMut(&Address) + Send,
    ) -> Result<u64, Fault> {
        let _sweeping = self.sweeping.lock().await;
        let mut draft = self.bus.sweeps(&self.address).draft(self.scan_key).await?;
        self.delete_state(&self.list_name, rawdoc! {}).await?;
        let (mut hashes, mut is_first) = (Vec::new(), true);
        loop {
            let next = extras.next_extra()?;
            if hashes.len() == AT_ONCE || (next.is_none() && !hashes.is_empty()) {
                if std::mem::take(&mut is_first) {
                    self.edit(Edit::HasList(true)).await?;
                }
                let listed = |hash: u64| rawdoc! {"q": {"_id": hash as i64}, "u": {}, "upsert": true};
                let updates: RawArrayBuf = hashes.drain(..).map(listed).collect();
                self.write_state(
                    rawdoc! {"update": self.list_name.as_str(), "updates": updates, "writeConcern": {"w": "majority"}},
                )
                .await?;
            }
            let Some((authorship, entry)) = next else { break };
            let address = Address::decode(&entry)?;
            note(&address);
            hashes.push(address.hash());
            draft.remove(&address.target.to_string(), &address.shown_id(), authorship, entry.into()).await?;
        }
        extras.totals.iter().for_each(|(target, total)| draft.measure(target, *total));
        let count = draft.store().await?;
        self.carry_out().await?;
        Ok(count)
    }

    /// Carries out a sweep once an operator has confirmed it.
    pub async fn keep_sweeping(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _sweeping = self.sweeping.lock().await;
            let is_due = {
                let writer = self.writer.lock().await;
                writer.position.state.has_list && writer.position.is_owner()
            };
            if is_due && let Err(fault) = self.carry_out().await {
                tracing::debug!(sink = self.plan.name_of(&self.address), cause = %fault, "cannot sweep yet");
            }
        }
    }

    async fn carry_out(&self) -> Result<(), Fault> {
        let sweeps = self.bus.sweeps(&self.address);
        sweeps
            .carry_out(|entries| self.remove(entries, Some(Edit::OnlyListed)))
            .await
            .map_err(|it| it.fault().clone())?;
        let has_list = self.writer.lock().await.position.state.has_list;
        if has_list && sweeps.current().await?.is_empty() {
            self.delete_state(&self.list_name, rawdoc! {}).await?;
            self.edit(Edit::HasList(false)).await?;
        }
        Ok(())
    }

    /// Removes the sink's own copies of a collection that is gone. The collection that held them stays, with its indexes.
    pub(super) async fn remove_collection(&self, gone: &Namespace) -> Result<(), Fault> {
        let target = self.planner.template.of_namespace(gone).ok();
        let Some(target) = target.filter(|_| self.route.matcher.covers(&gone.db, &gone.collection)) else {
            return Ok(());
        };
        self.check_target(&target)?;
        let source = (gone.db.clone(), gone.collection.clone());
        let (targets, expected) = (BTreeSet::from([target]), Documents::new().map_err(file_fault)?);
        let mut extras = self.extras(&targets, expected, |page| source_of(page) != source).await?;
        let (mut entries, mut removed, mut kept) = (Vec::new(), 0_u64, 0_u64);
        while let Some((authorship, entry)) = extras.next_extra()? {
            match authorship {
                Authorship::Own => entries.push(Bytes::from(entry)),
                Authorship::Unproven => kept += 1,
            }
            if entries.len() == AT_ONCE {
                removed += AT_ONCE as u64;
                self.remove(std::mem::take(&mut entries), None).await.map_err(|it| it.fault().clone())?;
            }
        }
        removed += entries.len() as u64;
        self.remove(entries, None).await.map_err(|it| it.fault().clone())?;
        self.delete_state(&self.journal_name, rawdoc! {"db": source.0.as_str(), "collection": source.1.as_str()})
            .await?;
        let sink = self.plan.name_of(&self.address);
        tracing::info!(sink, namespace = %gone, removed, kept, "removed the sink's own copies of a collection that is gone");
        Ok(())
    }

    async fn remove(&self, entries: Vec<Bytes>, edit: Option<Edit>) -> Result<(), Failure> {
        let (mut events, mut plans, namespace) = (Vec::new(), Vec::new(), Arc::<Namespace>::default());
        for entry in entries {
            let address = Address::decode(&entry)?;
            plans.push(Ok(vec![Statement::delete(address.target.clone(), address.id())]));
            let event = Event::new(EventId(address.hash().into()), Op::Delete, namespace.clone());
            events.push(Event { key: Some(address.key), ..event });
        }
        let mut writer = self.writer.lock().await;
        writer.position.edit = edit;
        let outcomes = writer.write(&events, plans).await;
        writer.position.edit = None;
        outcomes
            .into_iter()
            .try_for_each(|outcome| if let Outcome::Failed(failure) = outcome { Err(failure) } else { Ok(()) })
    }

    async fn edit(&self, edit: Edit) -> Result<(), Fault> {
        let mut writer = self.writer.lock().await;
        writer.position.edit = Some(edit);
        let saved = writer.save().await;
        writer.position.edit = None;
        saved
    }

    async fn delete_state(&self, collection: &str, filter: RawDocumentBuf) -> Result<(), Fault> {
        self.write_state(rawdoc! {"delete": collection, "deletes": [{"q": filter, "limit": 0}]}).await
    }

    pub(super) async fn write_state(&self, command: RawDocumentBuf) -> Result<(), Fault> {
        journal::check(&self.mongo.command(&self.plan.state.database, command).await.map_err(outage)?).map_err(outage)
    }
}
