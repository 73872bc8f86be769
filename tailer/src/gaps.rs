//! The record of changes that some sinks never got. It is part of the checkpoint, and `status` shows it.

use opgate_event::date_text;
use opgate_proto::{bus::Missed, v1::Problem};

const KEPT: usize = 16;
const KEPT_FOR_MILLIS: i64 = 7 * 24 * 3600 * 1000;

#[derive(Default)]
pub(crate) struct Gaps(Vec<Missed>);

impl Gaps {
    pub(crate) fn restore(stored: Vec<Missed>) -> Self {
        Self(stored)
    }

    pub(crate) fn stored(&self) -> Vec<Missed> {
        self.0.clone()
    }

    /// Records and logs a gap, unless it affects no route.
    pub(crate) fn record(&mut self, source: &str, gap: Missed) {
        if gap.routes.is_empty() {
            return;
        }
        let gap = Missed { noticed: opgate_bus::now_ms(), ..gap };
        tracing::warn!(source, fix = gap.fix, "{}", describe(&gap));
        self.0.retain(|earlier| gap.noticed - earlier.noticed < KEPT_FOR_MILLIS);
        self.0.drain(..self.0.len().saturating_sub(KEPT - 1));
        self.0.push(gap);
    }

    /// For a cause that may recur with every change: one record grows to cover them all.
    pub(crate) fn extend(&mut self, source: &str, gap: Missed) {
        match self.0.iter_mut().find(|earlier| earlier.cause == gap.cause) {
            Some(earlier) => (earlier.to, earlier.noticed) = (gap.to, opgate_bus::now_ms()),
            None => self.record(source, gap),
        }
    }

    pub(crate) fn problems(&self) -> Vec<Problem> {
        let recent = self.0.iter().filter(|gap| opgate_bus::now_ms() - gap.noticed < KEPT_FOR_MILLIS);
        recent.map(|gap| Problem { cause: describe(gap), fix: gap.fix.clone(), time: gap.noticed }).collect()
    }
}

fn describe(gap: &Missed) -> String {
    let (from, to, routes) = (date_text(gap.from), date_text(gap.to), gap.routes.join(", "));
    format!("changes from {from} to {to} may be missing for {routes}: {}", gap.cause)
}
