//! Makes concurrent calls take turns in the order of their first try, even if one fails and is repeated later.

use std::collections::VecDeque;

use opgate_event::EventId;
use tokio::sync::watch;

/// A call is known by its first event.
#[derive(Default)]
pub struct Line(watch::Sender<VecDeque<EventId>>);

impl Line {
    /// Joins the line at the first try, and waits for every earlier call to leave it.
    pub async fn wait(&self, call: EventId) {
        self.0.send_if_modified(|line| {
            line.extend((!line.contains(&call)).then_some(call));
            false
        });
        // A message that is repeated after a crash shares its place with the first copy.
        let _ = self.0.subscribe().wait_for(|line| line.front() == Some(&call) || !line.contains(&call)).await;
    }

    pub fn leave(&self, call: EventId) {
        self.0.send_modify(|line| line.retain(|other| *other != call));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_call_that_is_repeated_keeps_its_place() {
        let line = Line::default();
        let may_go = |call| line.wait(EventId(call)).now_or_never().is_some();
        assert_eq!([1, 2, 3, 1].map(may_go), [true, false, false, true]);
        line.leave(EventId(1));
        assert_eq!([3, 2].map(may_go), [false, true]);
    }
}
