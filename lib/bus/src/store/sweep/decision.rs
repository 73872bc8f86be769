//! Whether a sweep goes ahead, waits or is void under a plan. No I/O.

use opgate_config::Plan;
use opgate_proto::{
    bus::Sweep,
    v1::{HeldSweep, Problem},
};

use super::Authorship;

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Remove(Authorship),
    Wait,
    /// It is done, or the config that it came from has been replaced.
    End,
}

pub(super) fn next(sweep: &Sweep, plan: &Plan, address: &str) -> Next {
    let Some((route, sink)) = plan.sink_at(address) else { return Next::End };
    let Some(limit) = sink.needs.max_sweep else { return Next::End };
    if sweep.scan_key != plan.scan_key(route, sink).combined() {
        return Next::End;
    }
    let (part, is_allowed) = match (&sweep.own, &sweep.unproven) {
        (Some(_), _) => (Authorship::Own, limit.allows(sweep.worst_count, sweep.worst_total)),
        (None, Some(unproven)) => (Authorship::Unproven, unproven.count == 0),
        (None, None) => return Next::End,
    };
    if is_allowed || sweep.is_confirmed { Next::Remove(part) } else { Next::Wait }
}

pub(super) fn held(sweep: &Sweep, plan: &Plan, address: &str) -> Option<(HeldSweep, Problem)> {
    match next(sweep, plan, address) {
        Next::Wait => {}
        Next::Remove(_) if !sweep.failure.is_empty() => {}
        Next::Remove(_) | Next::End => return None,
    }
    let (route, sink) = plan.sink_at(address)?;
    let [own, unproven] = [&sweep.own, &sweep.unproven].map(|part| part.clone().unwrap_or_default());
    let (count, total, sample) = (own.count + unproven.count, sweep.total, [own.sample, unproven.sample].concat());
    let foreign = format!("the sink cannot show that it wrote {} of them", unproven.count);
    let reason = match (own.count, unproven.count) {
        _ if !sweep.failure.is_empty() => format!("that fails: {}", sweep.failure),
        (0, _) => foreign,
        (_, 0) => format!("`max_sweep` is {}", sink.needs.max_sweep?),
        _ => format!("`max_sweep` is {}, and {foreign}", sink.needs.max_sweep?),
    };
    let ids = sample.join("`, `");
    let problem = Problem {
        cause: format!("a sweep is held: it would remove {count} of {total} documents, such as `{ids}`, and {reason}"),
        fix: format!(
            "correct the config, or run `opgate sweep {}` with `--confirm` or `--cancel`. Meanwhile a document that \
             changes and is turned away still leaves",
            route.name
        ),
        time: sweep.time,
    };
    Some((
        HeldSweep { id: sweep.id.clone(), count, total, unproven: unproven.count, sample, time: sweep.time },
        problem,
    ))
}
