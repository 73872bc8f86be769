//! Which other parents have the items that a batch adds or deletes. No I/O.

use std::collections::HashMap;

use opgate_mongo::state::{
    Key,
    items::{Order, Span},
};

/// By the item's id, with an entry for each collection in which it is sought.
#[derive(Default)]
pub struct Owners(HashMap<String, Vec<Sought>>);

struct Sought {
    /// The first parent that asked. Only parents of its collection count.
    asker: Key,
    /// At most two, so that one is not the parent that asks.
    owners: Vec<Key>,
    /// The latest of the item's removals from another parent than `asker`.
    removed: Option<Order>,
}

impl Owners {
    pub fn seek(&mut self, parent: &Key, id: &str) {
        if self.find(parent, id).is_none() {
            let sought = Sought { asker: parent.clone(), owners: Vec::new(), removed: None };
            self.0.entry(id.to_owned()).or_default().push(sought);
        }
    }

    /// Takes a parent's record into account. True if that settles some id.
    pub fn note(&mut self, parent: &Key, spans: &[Span]) -> bool {
        let mut has_settled = false;
        for span in spans {
            let Some(entries) = self.0.get_mut(&span.id) else { continue };
            let was_settled = entries.iter().all(Sought::is_settled);
            let Some(sought) = entries.iter_mut().find(|it| are_siblings(&it.asker, parent)) else { continue };
            match span.end {
                None if sought.owners.len() < 2 && !sought.owners.contains(parent) => {
                    sought.owners.push(parent.clone())
                }
                Some(end) if sought.asker != *parent && sought.removed.is_none_or(|it| it.is_before(end.order)) => {
                    sought.removed = Some(end.order);
                }
                _ => {}
            }
            has_settled |= !was_settled && entries.iter().all(Sought::is_settled);
        }
        has_settled
    }

    /// The ids that no other parent is known to have.
    pub fn sought(&self) -> Vec<String> {
        self.0.keys().filter(|id| self.is_sought(id)).cloned().collect()
    }

    pub fn is_sought(&self, id: &str) -> bool {
        self.0.get(id).is_some_and(|entries| !entries.iter().all(Sought::is_settled))
    }

    /// Another parent that has the item.
    pub fn other(&self, parent: &Key, id: &str) -> Option<&Key> {
        self.find(parent, id)?.owners.iter().find(|owner| *owner != parent)
    }

    /// Whether a parent lost the item after this point, so that its delete may reach the sinks last.
    pub fn is_removed_after(&self, parent: &Key, id: &str, order: Order) -> bool {
        self.find(parent, id).and_then(|sought| sought.removed).is_some_and(|removed| !removed.is_before(order))
    }

    fn find(&self, parent: &Key, id: &str) -> Option<&Sought> {
        self.0.get(id)?.iter().find(|sought| are_siblings(&sought.asker, parent))
    }
}

impl Sought {
    fn is_settled(&self) -> bool {
        self.owners.iter().any(|owner| *owner != self.asker)
    }
}

fn are_siblings(one: &Key, other: &Key) -> bool {
    one.parts().zip(other.parts()).is_some_and(|(one, other)| (one.0, one.1) == (other.0, other.1))
}
