//! How far the stream may have been sent before a crash, a config change or a seek. The caller passes in the time.

use std::time::Duration;

use tokio::time::Instant;

/// A stream whose answers have brought nothing for this long has caught up. Not every server moves an idle stream's
/// position to the present.
const CAUGHT_UP_AFTER: Duration = Duration::from_secs(3);

pub(crate) struct Repeats {
    /// No change beyond this cluster time was sent.
    end: u64,
    /// When the first of the latest answers that brought nothing came.
    idle_since: Option<Instant>,
}

impl Repeats {
    pub(crate) fn up_to(end: u64) -> Self {
        Self { end, idle_since: None }
    }

    pub(crate) fn extend_to(&mut self, time: u64) {
        *self = Self::up_to(self.end.max(time));
    }

    /// Takes each batch of the stream. It `has_moved` if it brought a change or a later position.
    pub(crate) fn note_batch(&mut self, has_moved: bool, now: Instant) {
        self.idle_since = self.idle_since.or(Some(now)).filter(|_| !has_moved);
        if self.idle_since.is_some_and(|since| now - since >= CAUGHT_UP_AFTER) {
            self.end = 0;
        }
    }

    /// Whether a change after this cluster time may have been sent.
    pub(crate) fn go_beyond(&self, time: u64) -> bool {
        time < self.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_end_at_their_time_or_when_the_stream_stands_still() {
        let (mut repeats, start) = (Repeats::up_to(10), Instant::now());
        assert!(!repeats.go_beyond(10));
        for (seconds, has_moved, goes_on) in [(5, false, true), (7, true, true), (9, false, true), (12, false, false)] {
            repeats.note_batch(has_moved, start + Duration::from_secs(seconds));
            assert_eq!(repeats.go_beyond(9), goes_on, "after {seconds} s");
        }
    }
}
