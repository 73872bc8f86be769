//! Runs a test's events through the router, the steps and the sinks' own code, on the test's clock. It sends nothing.

use opgate_bus::{Fault, HoldOutput, Target};
use opgate_config::{Plan, Preview, PreviewInput, Test};
use opgate_control::preview::previews;
use opgate_event::{Event, Op};
use opgate_processor::{Chain, Documents, OfflineHold, Processed, empty_finder};
use opgate_router::{Followed, Routes};

/// One thing that a sink would do, or the cause of a dead letter.
pub type Action = Result<Preview, Fault>;

/// A test that passes more scheduled runs than this is surely a mistake.
const MAX_RUNS: usize = 10_000;

struct DryRun<'p> {
    plan: &'p Plan,
    /// Epoch milliseconds.
    now: i64,
    followed: Followed,
    documents: Documents,
    scheduled_runs: usize,
    /// One for each route of the plan.
    routes: Vec<RouteRun>,
}

struct RouteRun {
    hold: Option<OfflineHold>,
    chain: Chain,
    /// When its `schedule` next runs it.
    next_run: Option<i64>,
    /// For each of its sinks.
    actions: Vec<Vec<Action>>,
}

pub struct Results {
    /// What each sink of the plan would do, by `route/sink`.
    pub actions: Vec<(String, Vec<Action>)>,
    /// A line for each route whose `timer` or `debounce` still holds a document at the end.
    pub waiting: String,
}

pub async fn run(plan: &Plan, test: &Test) -> Result<Results, Fault> {
    let mut run = DryRun::new(plan, test).await?;
    for event in std::iter::once(&test.event).chain(&test.later) {
        run.pass_time(event.time).await?;
        run.take(event).await?;
    }
    run.pass_time(test.ends_at).await?;
    let show =
        |time: i64| bson::DateTime::from_millis(time).try_to_rfc3339_string().unwrap_or_else(|_| time.to_string());
    let mut waiting = String::new();
    for (route, state) in plan.routes.iter().zip(&run.routes) {
        if let Some(due) = state.hold.as_ref().and_then(OfflineHold::next_due) {
            let (name, due, end) = (&route.name, show(due), show(test.ends_at));
            waiting += &format!(
                "  {name}: a document waits until {due}, and the clock ended at {end}; add a `wait` to `events`\n"
            );
        }
    }
    let names =
        plan.routes.iter().flat_map(|route| route.sinks.iter().map(|sink| format!("{}/{}", route.name, sink.name)));
    Ok(Results { actions: names.zip(run.routes.into_iter().flat_map(|route| route.actions)).collect(), waiting })
}

impl<'p> DryRun<'p> {
    async fn new(plan: &'p Plan, test: &Test) -> Result<Self, Fault> {
        let (documents, mut routes) = (Documents::default(), Vec::new());
        for route in &plan.routes {
            let hold = OfflineHold::open(plan, route, &documents).await?;
            routes.push(RouteRun {
                hold,
                next_run: route.schedule.as_ref().and_then(|schedule| schedule.next_after(test.event.time)),
                // To a test of one event, MongoDB looks empty.
                chain: match test.later.is_empty() {
                    true => Chain::offline(route),
                    false => Chain::reading(route, std::sync::Arc::new(documents.clone())),
                },
                actions: route.sinks.iter().map(|_| Vec::new()).collect(),
            });
        }
        Ok(Self { plan, now: test.event.time, followed: Followed::default(), documents, scheduled_runs: 0, routes })
    }

    /// Moves the clock, and starts the scheduled runs on the way.
    async fn pass_time(&mut self, until: i64) -> Result<(), Fault> {
        loop {
            let next = self.routes.iter().enumerate().filter_map(|(index, route)| Some((route.next_run?, index))).min();
            let Some((due, index)) = next.filter(|(due, _)| *due <= until) else { return self.release(until).await };
            self.scheduled_runs += 1;
            if self.scheduled_runs > MAX_RUNS {
                return Err(
                    Fault::new(format!("the test passes over {MAX_RUNS} scheduled runs")).fix("let less time pass")
                );
            }
            self.release(due).await?;
            let route = &self.plan.routes[index];
            self.routes[index].next_run = route.schedule.as_ref().and_then(|schedule| schedule.next_after(due));
            for event in route.scheduled_events(due, &self.documents.all()) {
                self.route(event).await?;
            }
        }
    }

    /// Moves the clock, and releases what is due on the way, each at its own time.
    async fn release(&mut self, until: i64) -> Result<(), Fault> {
        loop {
            let holds =
                self.routes.iter_mut().enumerate().filter_map(|(index, route)| Some((index, route.hold.as_mut()?)));
            let due =
                holds.filter_map(|(index, hold)| Some((hold.next_due().filter(|due| *due <= until)?, index, hold)));
            let Some((due, index, hold)) = due.min_by_key(|(due, ..)| *due) else { break };
            self.now = self.now.max(due);
            let output = hold.release(self.now).await?;
            self.after_hold(index, output).await;
        }
        self.now = until;
        Ok(())
    }

    /// An update that gives no document gets the one that earlier events lead to, as its source would look it up.
    async fn take(&mut self, event: &Event) -> Result<(), Fault> {
        let source = self.plan.source(&event.namespace.source);
        let looks_up =
            event.op == Op::Update && source.is_some_and(|it| it.documents != opgate_config::Documents::None);
        let document = self.documents.apply(event).filter(|_| looks_up).or_else(|| event.document.clone());
        self.route(Event { document, ..event.clone() }).await
    }

    async fn route(&mut self, event: Event) -> Result<(), Fault> {
        let routes = Routes::new(self.plan, &event.namespace.source, empty_finder);
        let routed = routes.decide(&[event], &mut self.followed).await?.remove(0);
        for (index, route) in self.plan.routes.iter().enumerate() {
            let counts: Vec<_> = self.routes[index].actions.iter().map(Vec::len).collect();
            for (target, event) in &routed.to {
                match *target {
                    Target::Sink { route, sink } if route == index => self.deliver(index, sink, event).await,
                    Target::Steps { route } if route == index => self.through_hold(index, event).await?,
                    Target::Sink { .. } | Target::Steps { .. } => {}
                }
            }
            // A removal whose match failed still reaches the mirrors.
            if let Some((_, fault)) = routed.rejected.iter().find(|(id, _)| *id == route.id) {
                let sinks = self.routes[index].actions.iter_mut().zip(counts);
                sinks
                    .filter(|(actions, count)| actions.len() == *count)
                    .for_each(|(it, _)| it.push(Err(fault.clone())));
            }
        }
        Ok(())
    }

    async fn through_hold(&mut self, route: usize, event: &Event) -> Result<(), Fault> {
        let Some(hold) = &mut self.routes[route].hold else {
            self.through_steps(route, vec![event.clone()]).await;
            return Ok(());
        };
        for output in hold.take(event, self.now).await? {
            self.after_hold(route, output).await;
        }
        Ok(())
    }

    async fn after_hold(&mut self, route: usize, HoldOutput { events, rejected, .. }: HoldOutput) {
        for (_, fault) in rejected {
            self.routes[route].actions.iter_mut().for_each(|actions| actions.push(Err(fault.clone())));
        }
        self.through_steps(route, events).await;
    }

    /// The steps may turn an event into none or several.
    async fn through_steps(&mut self, route: usize, events: Vec<Event>) {
        for event in events {
            for Processed { event, sinks, failure } in self.routes[route].chain.run(vec![event]).await {
                for sink in 0..self.routes[route].actions.len() {
                    if sinks.contains(&sink) {
                        self.deliver(route, sink, &event).await;
                    } else if let Some(failure) = &failure {
                        self.routes[route].actions[sink].push(Err(failure.fault().clone()));
                    }
                }
            }
        }
    }

    async fn deliver(&mut self, index: usize, sink: usize, event: &Event) {
        let (plan, route) = (self.plan, &self.plan.routes[index]);
        let actions = previews(&route.sinks[sink], PreviewInput { plan, route, event, finder: empty_finder() }).await;
        let actions = actions.map_or_else(|fault| vec![Err(fault)], |all| all.into_iter().map(Ok).collect());
        self.routes[index].actions[sink].extend(actions);
    }
}
