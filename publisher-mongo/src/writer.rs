//! Runs the statements of a batch in transactions, and isolates the events that MongoDB refuses.
//!
//! Any error ends a transaction. So the next one takes only the events up to the refused one, or half of them after a
//! conflict, and each success doubles the size again.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use bson::rawdoc;
use mongodb::error::ErrorKind;
use opgate_bus::{Bus, Failure, Fault, Outcome};
use opgate_config::Route;
use opgate_event::{Event, Value};
use opgate_mongo::exactly_once::{Attempt, SinkStore, TransactionError, is_contention};

use crate::{
    refusal::{Blame, NOT_IN_TRANSACTION, blame, describe, outage},
    size_limit::SizeLimit,
    statement::{Command, Kind, Planned, commands},
    store::Session,
};

/// How often a transaction is tried in a row before its conflicts are reported as an outage.
const ATTEMPTS: u64 = 30;
/// An attempt that fails after this long is reported at once.
const SLOW_ATTEMPT: Duration = Duration::from_secs(10);

/// What a sink stores about its writes, in the transaction that makes them.
pub trait Position: Send {
    /// Begins the transaction, and says for each event whether it is still to be applied.
    fn begin(&mut self, session: &mut Session, events: &[Event]) -> impl Future<Output = Attempt<Vec<bool>>> + Send;

    fn commit(&mut self, session: &mut Session, batch: Written<'_>) -> impl Future<Output = Attempt<()>> + Send;
}

/// The events of a transaction. The slices have one length.
#[derive(Clone, Copy)]
pub struct Written<'w> {
    pub events: &'w [Event],
    pub plans: &'w [Planned],
    pub is_due: &'w [bool],
    /// Whether an upsert of the event inserted a document.
    pub is_upserted: &'w [bool],
}

pub struct Writer<P> {
    pub session: Session,
    pub position: P,
    bus: Bus,
    /// The route's id, if the tailer must know its sessions.
    watching_route: Option<String>,
    announced_session: u64,
    size_limit: SizeLimit,
}

/// Why a transaction failed.
enum Setback {
    Refused {
        event: usize,
        fault: Fault,
    },
    /// One of several events is at fault.
    Malformed,
    Conflict(Fault),
    /// Another writer of this sink holds its position.
    Occupied(Fault),
    /// A transaction that spans shards cannot create a collection. MongoDB may only say so at the commit.
    MayBeMissing(Fault),
    Outage(Fault),
}

impl<P: Position> Writer<P> {
    pub fn new(bus: &Bus, route: &Route, session: Session, position: P) -> Self {
        let watching_route = route.may_see_own_writes().then(|| route.id.clone());
        Self {
            session,
            position,
            bus: bus.clone(),
            watching_route,
            announced_session: 0,
            size_limit: SizeLimit::default(),
        }
    }

    /// Safe to repeat after any failure, even one that leaves it unknown whether a transaction was committed.
    pub async fn write(&mut self, events: &[Event], mut plans: Vec<Planned>) -> Vec<Outcome> {
        if plans.iter().all(|plan| plan.as_ref().is_ok_and(Vec::is_empty)) {
            return vec![Outcome::Skipped; events.len()];
        }
        let (mut outcomes, mut size, mut attempts) = (Vec::with_capacity(events.len()), events.len(), 0);
        let mut has_created = false;
        while outcomes.len() < events.len() {
            let (start, began) = (outcomes.len(), Instant::now());
            let end = events.len().min(start + size.min(self.size_limit.events()));
            let setback = match self.transact(&events[start..end], &plans[start..end]).await {
                Ok(is_due) => {
                    outcomes.extend(plans[start..end].iter().zip(is_due).map(|(plan, is_due)| outcome(plan, is_due)));
                    (size, attempts) = ((end - start) * 2, 0);
                    continue;
                }
                Err(setback) => setback,
            };
            let is_slow = began.elapsed() > SLOW_ATTEMPT;
            if is_slow {
                self.size_limit.note(end - start, began.elapsed());
            }
            self.session.abort().await;
            attempts += 1;
            let may_retry = attempts < ATTEMPTS && !is_slow;
            let pause = Duration::from_millis(fastrand::u64(..=attempts * 4));
            match setback {
                Setback::Refused { event, fault } => (plans[start + event], size) = (Err(fault), event + 1),
                Setback::Malformed => size = (end - start).div_ceil(2),
                Setback::Conflict(_) if may_retry => {
                    size = (end - start).div_ceil(2);
                    tokio::time::sleep(pause).await;
                }
                Setback::Occupied(_) if may_retry => {
                    // If this fails, so does the next attempt, which says why.
                    drop(self.session.displace_others().await);
                    tokio::time::sleep(pause).await;
                }
                Setback::MayBeMissing(_) if !has_created => {
                    self.create_collections(&plans[start..]).await;
                    has_created = true;
                }
                Setback::Conflict(fault)
                | Setback::Occupied(fault)
                | Setback::MayBeMissing(fault)
                | Setback::Outage(fault) => {
                    outcomes.resize(events.len(), Outcome::Failed(Failure::Outage(fault)));
                }
            }
        }
        outcomes
    }

    /// Commits a transaction that holds no event, so that the position can change.
    pub async fn save(&mut self) -> Result<(), Fault> {
        let mut attempts = 0;
        while let Err(setback) = self.transact(&[], &[]).await {
            self.session.abort().await;
            attempts += 1;
            match setback {
                Setback::Occupied(_) | Setback::Conflict(_) if attempts < ATTEMPTS => {
                    self.session.displace_others().await.map_err(outage)?;
                    tokio::time::sleep(Duration::from_millis(attempts * 4)).await;
                }
                Setback::Occupied(fault)
                | Setback::Conflict(fault)
                | Setback::MayBeMissing(fault)
                | Setback::Outage(fault) => return Err(fault),
                Setback::Refused { .. } | Setback::Malformed => unreachable!("it has no statement"),
            }
        }
        Ok(())
    }

    /// Errors are ignored. If one matters, the next transaction fails and says why.
    async fn create_collections(&self, plans: &[Planned]) {
        let may_create = plans.iter().flatten().flatten().filter(|statement| statement.kind != Kind::Delete);
        for target in BTreeSet::from_iter(may_create.map(|statement| &statement.target)) {
            let create = rawdoc! {"create": target.collection.as_str()};
            drop(self.session.store.mongo().command(&target.db, create).await);
        }
    }

    async fn transact(&mut self, events: &[Event], plans: &[Planned]) -> Result<Vec<bool>, Setback> {
        let is_due =
            self.position.begin(&mut self.session, events).await.map_err(|it| setback(it, Setback::Occupied))?;
        let session = self.session.id();
        if let Some(route) = self.watching_route.as_ref().filter(|_| session != self.announced_session) {
            self.bus.add_write_session(route, session).await.map_err(Setback::Outage)?;
            self.announced_session = session;
        }
        let mut statements = Vec::with_capacity(plans.len());
        for (at, plan) in plans.iter().enumerate().filter(|(at, _)| is_due[*at]) {
            statements.extend(plan.iter().flatten().map(|statement| (at, statement)));
        }
        let (mut is_upserted, began) = (vec![false; events.len()], Instant::now());
        for command in commands(statements.into_iter()) {
            self.run(&command, &mut is_upserted).await?;
        }
        // The rest of a transaction takes about as long whatever its size.
        if !events.is_empty() {
            self.size_limit.note(events.len(), began.elapsed());
        }
        let written = Written { events, plans, is_due: &is_due, is_upserted: &is_upserted };
        self.position.commit(&mut self.session, written).await.map_err(|it| setback(it, Setback::Conflict))?;
        Ok(is_due)
    }

    async fn run(&mut self, command: &Command<'_>, is_upserted: &mut [bool]) -> Result<(), Setback> {
        let target = &command.first().target;
        let reply = match self.session.command(&target.db, command.encode()).await {
            Ok(reply) => reply,
            Err(error) => {
                let ErrorKind::Command(refusal) = &*error.kind else { return Err(Setback::Outage(outage(error))) };
                return Err(refused(command, None, refusal.code, &refusal.message));
            }
        };
        let reply = Value::from(&*reply);
        let event_of = |item: Value| Some(command.0.get(usize::try_from(item.get("index")?.as_i64()?).ok()?)?.0);
        if let Some(error) = reply.get("writeErrors").and_then(|errors| errors.items().next()) {
            let code = error.get("code").and_then(Value::as_i64).and_then(|code| code.try_into().ok()).unwrap_or(1);
            let message = error.get("errmsg").and_then(Value::as_str).unwrap_or_default();
            return Err(refused(command, event_of(error), code, &message));
        }
        reply
            .get("upserted")
            .into_iter()
            .flat_map(Value::items)
            .filter_map(event_of)
            .for_each(|at| is_upserted[at] = true);
        Ok(())
    }
}

/// `event` is the one that MongoDB names, if it names one.
fn refused(command: &Command<'_>, event: Option<usize>, code: i32, message: &str) -> Setback {
    let (target, first) = (&command.first().target, command.0[0].0);
    let (fault, only) =
        (describe(target, code, message), command.0.iter().all(|(at, _)| *at == first).then_some(first));
    match (blame(code, event.is_some()), event.or(only)) {
        (Blame::Statement, Some(event)) => Setback::Refused { event, fault },
        (Blame::Statement, None) => Setback::Malformed,
        (Blame::Conflict, _) => Setback::Conflict(fault),
        (Blame::Server, _) if code == NOT_IN_TRANSACTION => Setback::MayBeMissing(fault),
        (Blame::Server, _) => Setback::Outage(fault),
    }
}

fn setback(error: TransactionError, contention: fn(Fault) -> Setback) -> Setback {
    match &error {
        TransactionError::Driver(driver) if is_contention(driver) => contention(outage(error)),
        TransactionError::Driver(driver) if code_of(driver) == Some(NOT_IN_TRANSACTION) => {
            Setback::MayBeMissing(outage(error))
        }
        _ => Setback::Outage(outage(error)),
    }
}

fn code_of(error: &mongodb::error::Error) -> Option<i32> {
    if let ErrorKind::Command(refusal) = &*error.kind { Some(refusal.code) } else { None }
}

fn outcome(plan: &Planned, is_due: bool) -> Outcome {
    match plan {
        Ok(statements) if is_due && !statements.is_empty() => Outcome::Done,
        Err(fault) if is_due => Outcome::Failed(Failure::DeadLetter(fault.clone())),
        _ => Outcome::Skipped,
    }
}
