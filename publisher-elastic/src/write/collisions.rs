//! Keeps a copy that another document accounts for, and reports two documents that have one address.
//!
//! Only a rival's own route can tell whether it selects that document, and where it puts it. So the rival is read again,
//! with a note that says what to do once that is known.

use opgate_bus::{Failure, Fault};
use opgate_config::{Deletes, WriteMode};
use opgate_event::Event;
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
pub async fn resume(sink: &Sink, changes: &mut [Change<'_>], suffixes: &[&str]) -> Result<(), Failure> {
    let (mut deletes, mut contested) = (Bulk::default(), Vec::new());
    for (position, change) in changes.iter_mut().enumerate() {
        let Some(note) = note_of(change.event) else { continue };
        let (Note::Vacated(address, _) | Note::Overwritten(address)) = &note;
        let has_address = change.put().is_some_and(|put| put.address == *address);
        let is_removal = matches!(change.intent, Intent::Remove);
        match note {
            // The higher version keeps the copy from the delete of another rival.
            Note::Vacated(_, version) if has_address => change.version = change.version.max(version + 1),
            Note::Vacated(address, version) if is_removal || change.put().is_some() => {
                suffixes.iter().for_each(|suffix| deletes.delete(&address, suffix, version));
            }
            Note::Overwritten(address) if has_address => contested.push((position, address)),
            Note::Vacated(..) | Note::Overwritten(_) => {}
        }
        if is_removal {
            change.intent = Intent::Keep;
        }
    }
    for item in deletes.send(&sink.cluster).await {
        if let Item::Failed(failure) = item {
            return Err(failure);
        }
    }
    let subjects: Vec<Subject<'_>> = contested.iter().map(|(at, address)| (changes[*at].event, address)).collect();
    let found = rivals::find(sink, &Copies::default(), &subjects).await?;
    for ((position, address), rivals) in contested.iter().zip(found) {
        let Some((db, collection, _)) = rivals.first().and_then(|rival| rival.key.parts()) else { continue };
        let index = &address.index;
        let cause = format!("another document, of `{db}.{collection}`, has the same id, so `{index}` holds only one");
        let fix = "delete one of the two, or give the sink an `id` that tells them apart, such as `{db}.{collection}.{key._id}`";
        changes[*position].fail(Failure::DeadLetter(Fault::new(cause).fix(fix)));
    }
    Ok(())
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
        let found = rivals::find(sink, copies, &subjects(changes, obsolete)).await?;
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
        let found = rivals::recorded(sink, copies, &subjects(changes, deleted)).await?;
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
        let subjects: Vec<Subject<'_>> = unnoted.filter_map(|new| Some((new.event, &new.put()?.address))).collect();
        let found = rivals::find(sink, copies, &subjects).await?;
        let contested = subjects.iter().zip(found).filter(|(_, rivals)| !rivals.is_empty()).take(REPORTED);
        self.0.extend(contested.map(|(subject, rivals)| (Note::Overwritten(subject.1.clone()), rivals)));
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

fn subjects<'a>(changes: &[Change<'a>], addresses: &'a [Vec<Address>]) -> Vec<Subject<'a>> {
    let mut subjects = Vec::new();
    for (change, addresses) in changes.iter().zip(addresses) {
        subjects.extend(addresses.iter().map(|address| (change.event, address)));
    }
    subjects
}

fn note_of(event: &Event) -> Option<Note> {
    let note = &event.recipients.as_ref()?.note;
    note.starts_with('{').then(|| serde_json::from_str(note).ok())?
}
