//! Keeps a copy that another document accounts for, and reports two documents that have one address.
//!
//! Only a rival's own route can tell whether it selects that document, and where it puts it. So the rival is read again,
//! with a note that says what to do once that is known.

use opgate_bus::{Failure, Fault};
use opgate_config::{Deletes, WriteMode};
use opgate_event::{Event, Op, touches};
use serde::{Deserialize, Serialize};

use super::{
    change::Change,
    copies::Copies,
    rivals::{self, Rival, Subject},
};
use crate::{
    cluster::{Bulk, Item},
    layout::{Address, Intent},
    sink::Sink,
};

/// How many of a batch's collisions are reported. A config that invites them may cause one for every document.
const REPORTED: usize = 10;

#[derive(Serialize, Deserialize)]
enum Note {
    /// A document left this address at this version. The rival takes the copy over, or else the copy is deleted.
    Vacated(Address, u64),
    /// A document was written to this address. If the rival has it too, the rival becomes a dead letter.
    Overwritten(Address),
}

/// The rivals to read again once the batch is written.
#[derive(Default)]
pub struct Rereads<'s>(Vec<(Note, Vec<Rival<'s>>)>);

/// Acts on the notes of rivals that were read again. `suffixes` name the indexes to delete in.
///
/// With `write: update` no version guards a copy, so only the records can tell whether it may go. The vacated address is
/// then returned for its change, to be treated as one that the document itself has left.
pub async fn resume(
    sink: &Sink,
    changes: &mut [Change<'_>],
    suffixes: &[&str],
) -> Result<Vec<Option<Address>>, Failure> {
    let (mut deletes, mut contested, mut vacated) = (Bulk::default(), Vec::new(), vec![None; changes.len()]);
    for (position, change) in changes.iter_mut().enumerate() {
        let Some(note) = note_of(change.event) else { continue };
        let (Note::Vacated(address, _) | Note::Overwritten(address)) = &note;
        let has_address = change.put().is_some_and(|put| put.address == *address);
        let is_removal = matches!(change.intent, Intent::Remove);
        match note {
            // The higher version keeps the copy from the delete of another rival.
            Note::Vacated(_, version) if has_address => change.version = change.version.max(version + 1),
            Note::Vacated(address, version) if is_removal || change.put().is_some() => match sink.options().write {
                WriteMode::Update => vacated[position] = Some(address),
                WriteMode::Replace => suffixes.iter().for_each(|suffix| deletes.delete(&address, suffix, version)),
            },
            Note::Overwritten(address) if has_address => contested.push((position, address)),
            Note::Vacated(..) | Note::Overwritten(_) => {}
        }
        if is_removal && vacated[position].is_none() {
            change.intent = Intent::Keep;
        }
    }
    for item in deletes.send(&sink.cluster).await {
        if let Item::Failed(failure) = item {
            return Err(failure);
        }
    }
    let subjects: Vec<_> = (contested.iter())
        .map(|(at, address)| Subject { event: Some(changes[*at].event), address, asks_source: true })
        .collect();
    let found = rivals::find(sink, &Copies::default(), &subjects).await?;
    for ((position, address), rivals) in contested.iter().zip(found) {
        let other = rivals.iter().find(|rival| !rival.is_document_of(sink, changes[*position].event));
        let Some((db, collection, _)) = other.and_then(|rival| rival.key.parts()) else { continue };
        let index = &address.index;
        let cause = format!("another document, of `{db}.{collection}`, has the same id, so `{index}` holds only one");
        let fix = "delete one of the two, or give the sink an `id` that tells them apart, such as `{db}.{collection}.{key._id}`";
        changes[*position].fail(Failure::DeadLetter(Fault::new(cause).fix(fix)));
    }
    Ok(vacated)
}

/// Of the copies that a sweep would remove, each with its version, those that have no rival. The rivals of the others are
/// read again, and take the copy over or delete it.
pub async fn uncontested(sink: &Sink, copies: Vec<(Address, u64)>) -> Result<Vec<(Address, u64)>, Failure> {
    let subjects: Vec<_> =
        copies.iter().map(|(address, _)| Subject { event: None, address, asks_source: true }).collect();
    let found = rivals::find(sink, &Copies::default(), &subjects).await?;
    let (mut rereads, mut free) = (Rereads::default(), Vec::new());
    for ((address, version), rivals) in copies.into_iter().zip(found) {
        if rivals.is_empty() {
            free.push((address, version));
        } else {
            rereads.0.push((Note::Vacated(address, version), rivals));
        }
    }
    rereads.send(sink).await?;
    Ok(free)
}

/// Whether the document may be new to the index. Call it before [`Copies::supersede`].
pub fn may_arrive(sink: &Sink, copies: &Copies, event: &Event) -> bool {
    if matches!(event.op, Op::Insert | Op::Read) {
        return true;
    }
    if sink.locations.is_some() {
        return copies.known(event).is_empty();
    }
    let is_changed = |path: &[String]| event.changes.as_ref().is_none_or(|changes| touches(changes, &path.join(".")));
    sink.route.matcher.query.as_ref().is_some_and(|query| query.paths().any(is_changed))
}

impl<'s> Rereads<'s> {
    /// Takes the addresses that have rivals out of `obsolete`, which lists what each change deletes, and returns them.
    pub async fn spare(
        &mut self,
        sink: &'s Sink,
        copies: &Copies,
        changes: &[Change<'_>],
        obsolete: &mut [Vec<Address>],
    ) -> Result<Vec<Vec<Address>>, Failure> {
        let found = rivals::find(sink, copies, &subjects(changes, obsolete, true)).await?;
        let spared = self.vacate(changes, obsolete, found);
        obsolete.iter_mut().zip(&spared).for_each(|(all, spared)| all.retain(|address| !spared.contains(address)));
        Ok(spared)
    }

    /// Restores a copy that another batch recorded and wrote between [`Self::spare`] and the deletes.
    pub async fn restore(
        &mut self,
        sink: &'s Sink,
        copies: &Copies,
        changes: &[Change<'_>],
        deleted: &[Vec<Address>],
    ) -> Result<(), Failure> {
        if sink.locations.is_none() {
            return Ok(());
        }
        let found = rivals::find(sink, copies, &subjects(changes, deleted, false)).await?;
        self.vacate(changes, deleted, found);
        Ok(())
    }

    fn vacate(
        &mut self,
        changes: &[Change<'_>],
        left: &[Vec<Address>],
        found: Vec<Vec<Rival<'s>>>,
    ) -> Vec<Vec<Address>> {
        let (mut found, mut shared) = (found.into_iter(), vec![Vec::new(); changes.len()]);
        for (position, addresses) in left.iter().enumerate() {
            for (address, rivals) in addresses.iter().zip(&mut found).filter(|(_, rivals)| !rivals.is_empty()) {
                self.0.push((Note::Vacated(address.clone(), changes[position].version), rivals));
                shared[position].push(address.clone());
            }
        }
        shared
    }

    /// `arrivals` are documents that may be new at their address, and met a copy there.
    pub async fn report(&mut self, sink: &'s Sink, copies: &Copies, arrivals: &[&Change<'_>]) -> Result<(), Failure> {
        // With `write: update`, documents share a copy by design.
        if sink.options().deletes == Deletes::Ignore || sink.options().write == WriteMode::Update {
            return Ok(());
        }
        let unnoted = arrivals.iter().filter(|change| note_of(change.event).is_none());
        let subjects: Vec<_> = unnoted
            .filter_map(|new| Some(Subject { event: Some(new.event), address: &new.put()?.address, asks_source: true }))
            .collect();
        let mut found = rivals::find(sink, copies, &subjects).await?;
        for (subject, rivals) in subjects.iter().zip(&mut found) {
            rivals.retain(|rival| !subject.event.is_some_and(|event| rival.is_document_of(sink, event)));
        }
        let contested = subjects.iter().zip(found).filter(|(_, rivals)| !rivals.is_empty()).take(REPORTED);
        self.0.extend(contested.map(|(subject, rivals)| (Note::Overwritten(subject.address.clone()), rivals)));
        Ok(())
    }

    pub async fn send(self, sink: &Sink) -> Result<(), Failure> {
        for (note, rivals) in self.0 {
            let note = serde_json::to_string(&note).expect("a note is text and numbers");
            for Rival { route, sink_id, key } in rivals {
                sink.reread_for(route, &sink_id, &[key], &note).await?;
            }
        }
        Ok(())
    }
}

fn subjects<'a>(changes: &[Change<'a>], addresses: &'a [Vec<Address>], asks_source: bool) -> Vec<Subject<'a>> {
    let mut subjects = Vec::new();
    for (change, addresses) in changes.iter().zip(addresses) {
        // Two documents that exist and are not selected would ask for each other without end.
        let asks_source = asks_source && !addresses.is_empty() && note_of(change.event).is_none();
        subjects.extend(addresses.iter().map(|address| Subject { event: Some(change.event), address, asks_source }));
    }
    subjects
}

fn note_of(event: &Event) -> Option<Note> {
    let note = &event.recipients.as_ref()?.note;
    note.starts_with('{').then(|| serde_json::from_str(note).ok())?
}
