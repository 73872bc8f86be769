//! Events are parked by document and host. When the script that chooses the hosts changes, they must be split and
//! ordered anew, so the reader hands them out again before the queue's own messages.

use futures::{StreamExt, stream::BoxStream};
use opgate_proto::bus::Position;

use super::{Delivery, Receipt};
use crate::{
    Fault,
    store::{ParkedEvents, ParkedStore},
};

/// `script` identifies the script now in force, or is 0.
pub(super) fn requeue(position: &mut Position, script: u64) {
    if std::mem::replace(&mut position.parked_under, script) == script {
        return;
    }
    // A document's own backlog is older than its destination's, and both are older than any that is requeued already.
    let mut backlogs: Vec<_> = position.parked.drain().collect();
    backlogs.sort_by_key(|(key, backlog)| (*key == backlog.destination, backlog.oldest));
    position.requeued.splice(..0, backlogs.into_iter().map(|(_, backlog)| backlog));
}

/// None if there are none.
pub(super) fn read(position: &Position, store: ParkedEvents) -> Option<BoxStream<'static, Result<Delivery, Fault>>> {
    let (backlogs, has_script, store) =
        (position.requeued.clone(), position.parked_under != 0, std::sync::Arc::new(store));
    let messages = backlogs.into_iter().flat_map(|backlog| {
        (0..backlog.messages).map(move |at| (backlog.first + at, if at == 0 { backlog.done as usize } else { 0 }))
    });
    let deliver = move |(number, done)| {
        let store = store.clone();
        async move {
            let Some((mut events, stored_at)) = store.read(number).await? else {
                return Ok(Delivery::empty(Receipt::Requeued(None)));
            };
            events.drain(..done);
            events.iter_mut().filter(|_| !has_script).for_each(|event| event.requests = None);
            Ok(Delivery { events, ..Delivery::empty(Receipt::Requeued(Some(stored_at))) })
        }
    };
    (!position.requeued.is_empty()).then(|| futures::stream::iter(messages).map(deliver).buffered(4).boxed())
}

/// Moves the position past the first requeued message.
pub(super) fn advance(position: &mut Position) {
    let Some(backlog) = position.requeued.first_mut() else { return };
    backlog.events -= backlog.events / backlog.messages;
    (backlog.first, backlog.messages, backlog.done) = (backlog.first + 1, backlog.messages - 1, 0);
    if backlog.messages == 0 {
        position.requeued.remove(0);
    }
}
