//! Turns events into statements. Its only I/O is running the script.

use std::sync::Arc;

use opgate_bus::Fault;
use opgate_config::{MongoMode, MongoSink, Plan};
use opgate_event::{Doc, DocBuilder, Event, Namespace, Op, Value};
use opgate_script::{Call, Finder, event_document};

use crate::{
    statement::{Kind, Planned, Statement},
    target::{Target, TargetTemplate},
    update,
};

pub struct Planner {
    pub template: TargetTemplate,
    pub mode: MongoMode,
}

/// Renders the template once for each run of events from one collection, if it depends on nothing else.
struct Targets<'t> {
    template: &'t TargetTemplate,
    is_stable: bool,
    last: Option<(Arc<Namespace>, Arc<Target>)>,
}

impl Planner {
    pub fn new(plan: &Plan, options: &MongoSink) -> Result<Self, Fault> {
        Self::with(TargetTemplate::new(&options.collection, &plan.state.database)?, options)
    }

    pub fn with(template: TargetTemplate, options: &MongoSink) -> Result<Self, Fault> {
        if options.is_mirror() && !template.depends_only_on_namespace() {
            let fault = Fault::new("a mirror's `collection` can use only `{db}` and `{collection}`");
            return Err(fault.fix("give each collection a route"));
        }
        Ok(Self { template, mode: options.mode.clone() })
    }

    /// An error is an outage.
    pub async fn plan(&self, events: &[Event], finder: &Arc<dyn Finder>) -> Result<Vec<Planned>, Fault> {
        let (script, mut targets) = match &self.mode {
            MongoMode::Update(script) => (script, self.targets()),
            MongoMode::Mirror { .. } => return Ok(self.copies(events)),
            MongoMode::Insert => {
                let mut targets = self.targets();
                return Ok(events.iter().map(|event| insert(targets.of(event)?, event)).collect());
            }
        };
        let results = script.evaluate_query(events.iter().map(Call::event).collect(), Some(finder)).await;
        let mut plans = Vec::with_capacity(events.len());
        for (event, result) in events.iter().zip(results) {
            plans.push(match result {
                Ok(result) => update::statements(result.get(), event).and_then(|bodies| {
                    bodies.into_iter().map(|(kind, body)| Statement::new(targets.of(event)?, kind, body)).collect()
                }),
                Err(error) if error.is_outage() => return Err(Fault::new(&error).fix(error.fix())),
                Err(error) => Err(Fault::new(&error).fix(error.fix())),
            });
        }
        Ok(plans)
    }

    /// What a mirror writes. Nothing for an event that leaves the copy as it is.
    pub fn copies(&self, events: &[Event]) -> Vec<Planned> {
        let mut targets = self.targets();
        let copy = |event: &Event| -> Planned {
            let is_skipped = event.location.as_ref().is_some_and(|location| location.skip);
            let Some(id) = event.document_id().filter(|_| !is_skipped) else { return Ok(Vec::new()) };
            if event.op == Op::Delete || event.excluded {
                return Ok(vec![Statement::delete(targets.of(event)?, id)]);
            }
            let Some(document) = copy_of(event, id)? else { return Ok(Vec::new()) };
            Ok(vec![Statement::replace(targets.of(event)?, id, document.value())?])
        };
        events.iter().map(copy).collect()
    }

    fn targets(&self) -> Targets<'_> {
        Targets { template: &self.template, is_stable: self.template.depends_only_on_namespace(), last: None }
    }
}

impl Targets<'_> {
    fn of(&mut self, event: &Event) -> Result<Arc<Target>, Fault> {
        if let Some((_, target)) = self.last.as_ref().filter(|last| self.is_stable && last.0 == event.namespace) {
            return Ok(target.clone());
        }
        let target = self.template.render(event)?;
        self.last = Some((event.namespace.clone(), target.clone()));
        Ok(target)
    }
}

fn insert(target: Arc<Target>, event: &Event) -> Planned {
    let document = payload(event)?.unwrap_or_else(|| event_document(event).into());
    Ok(vec![Statement::new(target, Kind::Insert, document)?])
}

/// The document as a mirror holds it: with the source's `_id`, which comes first. None if the event has no document.
pub fn copy_of(event: &Event, id: Value<'_>) -> Result<Option<Doc>, Fault> {
    let Some(content) = payload(event)?.or_else(|| event.document.clone()) else { return Ok(None) };
    if content.value().fields().next() == Some((&b"_id"[..], id)) {
        return Ok(Some(content));
    }
    let mut copy = DocBuilder::with_capacity(content.as_bytes().len() + 32).with("_id", id);
    content.value().fields().filter(|(name, _)| *name != b"_id").for_each(|(name, value)| copy.push(name, value));
    Ok(Some(copy.finish().into()))
}

fn payload(event: &Event) -> Result<Option<Doc>, Fault> {
    let Some(payload) = &event.payload else { return Ok(None) };
    let document = payload.get().as_document().ok_or_else(|| {
        Fault::new("a collection holds only objects, and the transform returned something else")
            .fix("return an object, or null with `ignore_null: true` to leave the event out")
    })?;
    Ok(Some(payload.0.slice(document)))
}
