//! Decides the events that the router deferred for one route.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use opgate_bus::Fault;
use opgate_config::{Plan, Source};
use opgate_event::Event;
use opgate_script::Finder;
use tokio::sync::OnceCell;

use crate::{
    case::{Batch, Case, State},
    follow::Store,
    rule::{Conclusion, Decision, Rule},
};

/// After this long no more events are begun, so that finished ones move on and a new config can take effect.
pub const LONGEST_CALL: Duration = Duration::from_secs(10);
/// How many events are decided between two looks at the clock.
const CHUNK: usize = 16;

pub struct Finisher {
    pub rule: Rule,
    plan: Arc<Plan>,
    source: Source,
    finder: Arc<dyn Finder>,
    /// Opened at the first deferred event, so that a healthy route's reader needs no state database.
    store: OnceCell<Store>,
}

impl Finisher {
    /// Connects to nothing yet. `route` is an index into the plan.
    pub fn new(plan: &Arc<Plan>, route: usize) -> Option<Self> {
        let rule = Rule::new(plan, route);
        let source = plan.source(&rule.route.source)?.clone();
        let finder = opgate_mongo::source_finder(&source.uri);
        Some(Self { rule, plan: plan.clone(), source, finder, store: OnceCell::new() })
    }

    /// What becomes of the first events: all of them, unless that takes longer than [`LONGEST_CALL`].
    pub async fn finish(&self, events: &[Event]) -> Result<Vec<Conclusion>, Fault> {
        let (rule, batch, began) = (&self.rule, Batch::new(events), Instant::now());
        let store =
            self.store.get_or_try_init(|| Store::open(&self.plan, &self.source, std::slice::from_ref(rule))).await?;
        // The router sets `excluded` on a deferred event that an earlier route has stopped.
        let case = |(at, event): (usize, &Event)| {
            // The route may have lost a namespace while it was paused.
            let state = if rule.concerns(event) {
                rule.begin(event, event.excluded)
            } else {
                State::Decided(Decision::Ignored)
            };
            Case { at, state }
        };
        let mut cases: Vec<_> = events.iter().enumerate().map(case).collect();
        let mut finished = 0;
        while finished < cases.len() && (finished == 0 || began.elapsed() < LONGEST_CALL) {
            let end = cases.len().min(finished + CHUNK);
            rule.finish(&batch, &mut cases[finished..end], &self.finder).await?;
            finished = end;
        }
        let mut followed = store.load(&events[..finished]).await?;
        let conclude = |(Case { state, .. }, event): (Case, &Event)| {
            let state = if rule.concerns(event) { followed.apply(rule, event, state, event.excluded) } else { state };
            followed.note_finished(rule, event);
            match state {
                _ if !rule.concerns(event) => Conclusion { event: None, fault: None },
                State::Decided(decision) => Conclusion { event: rule.passed(event, decision), fault: None },
                State::Failed(fault) => rule.failed(event, fault),
                State::NeedsQuery | State::NeedsScript(_) => unreachable!("the case was finished"),
            }
        };
        let conclusions = cases.into_iter().zip(&events[..finished]).map(conclude).collect();
        store.save(followed).await?;
        Ok(conclusions)
    }
}
