//! Items that two parents have, as in the middle of a move.
//!
//! An item that another parent has too is not deleted. That parent is read again instead, and its event then writes the
//! item, or deletes it if the record was out of date. This needs the records of all earlier events, so calls are serial.

use std::collections::{HashMap, HashSet};

use opgate_bus::Failure;
use opgate_event::{Op, Purpose, Recipients};
use opgate_mongo::state::{Key, items::Order};

use super::{
    Unwind, Work, kind, note,
    owners::Owners,
    spans::{Delete, Kind},
    store::Parent,
};
use crate::batch;

/// The note of a read that restores a moved item.
pub const MOVED: &str = "unwind: moved";
/// The note of a read that only checks whether its parent still shares an id with another.
pub const SHARED: &str = "unwind: shared";

/// The parents to read again.
#[derive(Default)]
struct Rereads {
    /// By the sinks that are to get them.
    moved: HashMap<Vec<String>, HashSet<Key>>,
    shared: HashSet<Key>,
}

impl Unwind {
    /// Drops the deletes of items that have moved, and asks for their parents. `parents` are the batch's new records.
    pub(super) async fn follow_moves(
        &self,
        step: &str,
        all: &mut [Work<'_>],
        parents: &HashMap<Key, Parent>,
    ) -> Result<(), Failure> {
        let mut owners = Owners::default();
        for work in all.iter().filter(|work| work.slot.event.purpose() != Purpose::Verify) {
            let checked = work.items.iter().filter(|_| note(&work.slot.event) == SHARED).map(|item| &item.id);
            let deleted = work.effect.deletes.iter().map(|delete| &delete.id);
            checked.chain(&work.effect.added).chain(deleted).for_each(|id| owners.seek(&work.key, id));
        }
        parents.iter().for_each(|(key, parent)| _ = owners.note(key, &parent.spans));
        self.store.find_owners(&mut owners, parents).await?;
        let mut rereads = Rereads::default();
        all.iter_mut().for_each(|work| self.share(step, work, &owners, &mut rereads));
        // A route that takes no reads gets only those that are requested.
        let is_requested = !self.route.matcher.has_op(Op::Read);
        for (sinks, keys) in rereads.moved {
            let to = Recipients { sinks, note: MOVED.into(), is_requested, ..Recipients::default() };
            self.store.reread(&self.route, keys, to).await?;
        }
        let sinks = self.route.sinks.iter().map(|sink| self.route.address(sink)).collect();
        let check = Recipients { sinks, note: SHARED.into(), is_requested: true, ..Recipients::default() };
        self.store.reread(&self.route, rereads.shared, check).await
    }

    /// Deals with the event's items that another parent has, or had.
    fn share(
        &self,
        step: &str,
        Work { slot, key, items, effect, .. }: &mut Work<'_>,
        owners: &Owners,
        rereads: &mut Rereads,
    ) {
        let (event, mut moved) = (&slot.event, Vec::new());
        if note(event) == SHARED {
            if let Some(position) = items.iter().position(|item| owners.other(key, &item.id).is_some()) {
                let cause = format!("item {position} of `{}` has the id of another document's item", self.options.path);
                let fix = "remove one of the two, or add `{key._id}` to `id`";
                slot.failure = Some(Failure::DeadLetter(batch::step_fault(step, cause, fix)));
            }
            items.clear();
            return;
        }
        if note(event) == MOVED && !self.route.matcher.has_op(Op::Read) {
            items.clear();
        }
        effect.deletes.retain(|Delete { id, is_precaution, .. }| {
            let owner = owners.other(key, id);
            moved.extend(owner.filter(|_| !is_precaution).cloned());
            owner.is_none()
        });
        for id in effect.added.iter().filter(|_| matches!(kind(event), Kind::Current | Kind::Repair)) {
            match owners.other(key, id) {
                // An update is taken for the first half of a move.
                Some(_) if matches!(event.op, Op::Update | Op::Replace) => tracing::info!(
                    route = self.route.name, event = %event.id,
                    "an item has the id of another document's item, and takes its place"
                ),
                Some(owner) => _ = rereads.shared.insert(owner.clone()),
                // A retry has let the other parent's event go first.
                None if owners.is_removed_after(key, id, Order::of(event)) => moved.push(key.clone()),
                None => {}
            }
        }
        if !moved.is_empty() {
            rereads.moved.entry(self.addresses(event, |_| true)).or_default().extend(moved);
        }
    }
}
