//! Whether most of a queue's recent events have failed, and why. The caller passes in the time; no I/O.
//!
//! Each outcome adds to a weight, and weights fade only as new outcomes come. So a quiet queue keeps its last verdict.

use opgate_proto::{
    bus::{Cause, Recent},
    v1::Problem,
};

use crate::Fault;

const HALF_LIFE_MS: f64 = 10_000.0;
/// What came before counts as at least this many events and at most that many. So one bad event after a quiet hour is
/// not most of them, and a change after a busy minute still shows soon.
const MEMORY: (f64, f64) = (4.0, 1000.0);
const MAX_CAUSES: usize = 8;

pub(super) fn add(recent: &mut Recent, successes: u64, failures: &[Fault], now: i64) {
    if successes == 0 && failures.is_empty() {
        return;
    }
    let total = recent.succeeded + recent.failed;
    let faded = total * 0.5_f64.powf((now - recent.time).max(0) as f64 / HALF_LIFE_MS);
    let kept = if total > MEMORY.0 { faded.clamp(MEMORY.0, MEMORY.1) / total } else { 1.0 };
    recent.succeeded = recent.succeeded * kept + successes as f64;
    recent.failed = recent.failed * kept + failures.len() as f64;
    recent.time = now;
    if successes > 0 {
        recent.last_success = now;
    }
    recent.causes.iter_mut().for_each(|cause| cause.weight *= kept);
    recent.causes.retain(|cause| cause.weight > 0.01);
    for fault in failures {
        if let Some(known) = recent.causes.iter_mut().find(|known| known.cause == fault.cause()) {
            known.weight += 1.0;
            continue;
        }
        recent.causes.sort_by(|one, other| other.weight.total_cmp(&one.weight));
        recent.causes.truncate(MAX_CAUSES - 1);
        let (cause, fix) = (fault.cause().to_owned(), fault.remedy().to_owned());
        recent.causes.push(Cause { cause, fix, weight: 1.0, since: now });
    }
}

/// The commonest cause, if most events have failed.
pub(super) fn problem(recent: &Recent) -> Option<Problem> {
    let causes = recent.causes.iter().filter(|_| recent.failed > recent.succeeded);
    let Cause { cause, fix, since, .. } = causes.max_by(|one, other| one.weight.total_cmp(&other.weight))?;
    Some(Problem {
        cause: format!("most recent events failed; the commonest cause: {cause}"),
        fix: fix.clone(),
        time: *since,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each item is a pause in seconds, and then a letter for each event: `.` for a success, or else its cause.
    fn check(history: &[(i64, &str)], commonest: Option<char>) {
        let (mut recent, mut now) = (Recent::default(), 0);
        for (pause, events) in history {
            now += pause * 1000;
            for event in events.chars() {
                let failures = Vec::from_iter((event != '.').then(|| Fault::new(event)));
                add(&mut recent, u64::from(event == '.'), &failures, now);
            }
        }
        assert_eq!(problem(&recent).and_then(|problem| problem.cause.chars().last()), commonest, "{history:?}");
    }

    #[test]
    fn most_events_must_fail_and_the_commonest_cause_is_given() {
        let (good, bad) = (".".repeat(5000), "a".repeat(5000));
        check(&[], None);
        check(&[(0, "a.")], None);
        check(&[(0, "abb.")], Some('b'));
        check(&[(0, "cdefghijklzzmnopqzrstuv")], Some('z'));
        check(&[(0, &good), (3600, "a")], None);
        check(&[(0, &good), (3600, "a"), (3600, "a"), (3600, "a"), (3600, "a")], Some('a'));
        check(&[(0, &good), (0, &bad[..1000])], Some('a'));
        check(&[(0, &bad), (600, ".....")], None);
    }
}
