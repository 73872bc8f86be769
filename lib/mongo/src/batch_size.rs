//! Finds the batch size that keeps replies near 1 MiB. MongoDB limits a reply by count, but memory use is in bytes.

const TARGET_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchSize {
    count: usize,
    max: usize,
}

impl BatchSize {
    pub fn new(first: usize, max: usize) -> Self {
        Self { count: first, max }
    }

    pub fn get(self) -> usize {
        self.count
    }

    /// Adjusts the size after a reply, and returns whether it changed. Replies within a factor of three of the target
    /// change nothing, since a stream must reopen its cursor to use a new size.
    pub fn observe(&mut self, count: usize, bytes: usize) -> bool {
        let before = self.count;
        let fitting = (count.saturating_mul(TARGET_BYTES) / bytes.max(1)).clamp(1, self.max);
        if bytes > 3 * TARGET_BYTES {
            self.count = fitting.min(before);
        } else if count >= before && bytes < TARGET_BYTES / 3 {
            self.count = fitting.min(before * 16);
        }
        self.count != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(first: usize, document_bytes: usize, settles_on: usize) {
        let mut size = BatchSize::new(first, 1000);
        let changes = (0..10).filter(|_| size.observe(size.get(), size.get() * document_bytes)).count();
        assert_eq!(size.get(), settles_on);
        assert!(changes <= 3, "{changes} changes");
    }

    #[test]
    fn replies_settle_near_a_megabyte() {
        check(1, 100, 1000);
        check(1000, 1400, 1000);
        check(1000, 16 << 10, 64);
        check(1000, 9 << 20, 1);
    }

    #[test]
    fn a_reply_that_is_not_full_does_not_enlarge_the_next() {
        assert!(!BatchSize::new(16, 1000).observe(3, 300));
    }
}
