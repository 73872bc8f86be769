//! Takes an event through each route's match, steps and sinks, with the services' own code. It only reads MongoDB.

use std::sync::Arc;

use opgate_bus::{Bus, Fault};
use opgate_config::{Plan, Preview, PreviewInput, Route, Sink, Source, redact_url};
use opgate_event::{
    Event, Op, date_text,
    json::{self, Format},
};
use opgate_match::{Explanation, Followed, Rule, Store};
use opgate_mongo::Change;
use opgate_processor::{Chain, Processed};
use opgate_proto::v1::{ExplainedChange, Output, RouteVerdict, SinkVerdict};
use opgate_script::Finder;

use super::{Question, read::Found, traces::Traces};
use crate::preview::previews;

const MAX_JSON_BYTES: usize = 16 << 10;
/// For one change and one sink.
const MAX_EVENTS: usize = 50;

pub(super) struct Judge<'q> {
    plan: &'q Plan,
    rules: Vec<Rule>,
    /// One for each rule.
    chains: Vec<Chain>,
    /// Read from the state database, and never written back.
    followed: Followed,
    finder: Arc<dyn Finder>,
}

impl<'q> Judge<'q> {
    pub async fn open(question: &'q Question, source: &Source, found: &Found) -> Result<Self, Fault> {
        let (plan, finder) = (&*question.deployed.plan, opgate_mongo::source_finder(&source.uri));
        let rules = Vec::from_iter(question.routes(source).map(|(index, _)| Rule::new(plan, index)));
        let chains = rules.iter().map(|rule| Chain::reading(&rule.route, finder.clone())).collect();
        let events = Vec::from_iter(found.changes.iter().map(|change| &change.event).chain(&found.now).cloned());
        let followed = Store::open(plan, source, &rules).await?.load(&events).await?;
        Ok(Self { plan, rules, chains, followed, finder })
    }

    /// Call it in the order of the changes. `history` is None for the document as it is now.
    pub async fn explain(
        &mut self,
        event: &Event,
        mut history: Option<(&Bus, &mut Traces, &Change)>,
    ) -> Result<ExplainedChange, Fault> {
        let mut text = Vec::new();
        json::event(&mut text, event, Format::Plain);
        let source = event.namespace.source.clone();
        let mut change = ExplainedChange { source, op: "now".into(), event: shortened(&text), ..Default::default() };
        if history.is_some() {
            (change.op, change.time) = (event.op.to_string(), date_text(event.time));
            change.event_id = event.id.to_string();
        }
        let mut stopped_by = None;
        for (rule, chain) in self.rules.iter().zip(&self.chains) {
            let route = &rule.route;
            let event = Event { op: if history.is_some() { event.op } else { present_op(route) }, ..event.clone() };
            let explanation = rule.explain(&event, stopped_by, &mut self.followed, &self.finder).await?;
            stopped_by = stopped_by.or(explanation.stops.then_some(route.name.as_str()));
            let (mut verdict, processed) = through_steps(chain, explanation).await;
            if history.is_none() && event.op != Op::Read {
                verdict.notes.push(format!("judged as `{}`, since the route takes no `read` events", event.op));
            }
            for (at, sink) in route.sinks.iter().enumerate() {
                let events = processed.iter().filter(|it| it.sinks.contains(&at)).map(|it| &it.event);
                let (mut events, mut would_send) = (Vec::from_iter(events), Vec::new());
                if events.len() > MAX_EVENTS {
                    let (name, count) = (&sink.name, events.len());
                    verdict
                        .notes
                        .push(format!("`{name}` gets {count} events, of which the first {MAX_EVENTS} are shown"));
                    events.truncate(MAX_EVENTS);
                }
                for event in &events {
                    would_send.extend(self.outputs(route, sink, event, &change.event).await);
                }
                let expected = !would_send.is_empty() || verdict.verdict == "failed";
                let traced = match &mut history {
                    Some((bus, traces, change)) if route.unwinds() && !events.is_empty() => {
                        traces.of_items(bus, route, sink, change, &events).await?
                    }
                    Some((_, traces, change)) => traces.at_sink(route, sink, change, expected),
                    None => None,
                };
                if traced.is_some() || !would_send.is_empty() {
                    verdict.sinks.push(SinkVerdict {
                        sink: sink.name.clone(),
                        would_send,
                        ..traced.unwrap_or_default()
                    });
                }
            }
            change.routes.push(verdict);
        }
        Ok(change)
    }

    /// `shown` is the event's JSON, whose words need not be hidden in a URL.
    async fn outputs(&self, route: &Route, sink: &Sink, event: &Event, shown: &str) -> Vec<Output> {
        let is_public = |word: &str| word == route.name || shown.contains(word);
        let output = |Preview { url, method, index, id, topic, key, subject, body, removed, .. }| Output {
            method: method.unwrap_or_default(),
            url: url.map(|url| redact_url(&url, &is_public)).unwrap_or_default(),
            index: index.unwrap_or_default(),
            id: id.unwrap_or_default(),
            topic: topic.unwrap_or_default(),
            key: key.unwrap_or_default(),
            subject: subject.unwrap_or_default(),
            body: shortened(&body.unwrap_or_default()),
            removed,
            failure: String::new(),
        };
        let sink = sink.redacted();
        match previews(&sink, PreviewInput { plan: self.plan, route, event, finder: self.finder.clone() }).await {
            Ok(previews) => previews.into_iter().map(output).collect(),
            Err(fault) => vec![Output { failure: fault.to_string(), ..Output::default() }],
        }
    }
}

/// The verdict without its sinks, and what the steps made of the event if they got it.
async fn through_steps(chain: &Chain, explanation: Explanation) -> (RouteVerdict, Vec<Processed>) {
    let Explanation { conclusion, mut refusal, note, .. } = explanation;
    let (route, mut fault, mut processed) = (chain.route(), conclusion.fault, Vec::new());
    let mut notes = Vec::from_iter(note.map(str::to_owned));
    notes.extend(route.holding_step().map(|step| match route.has_timer() {
        true => "step 1 (timer) sends no change: it sets the timer, and sends the document when that is due".to_owned(),
        false => format!("step 1 ({}) may merge it into a later event, which has that one's id", step.name()),
    }));
    if let Some(event) = conclusion
        .event
        .filter(|_| !route.has_timer())
        .filter(|event| route.recipients(event).next().is_some() || route.may_remove_items(event))
    {
        let (results, excluded_by) = chain.run_one(event).await;
        refusal = refusal.or(excluded_by.map(|step| ("step", format!("{step} dropped it"))));
        fault = fault.or(results.iter().find_map(|it| it.failure.as_ref()).map(|failure| failure.fault().clone()));
        let is_excluded = results.iter().all(|it| it.event.excluded);
        if route.unwinds() && results.iter().any(|it| it.event.op != Op::Insert && it.event.op.is_document()) {
            notes.push("a removed item is shown only if an earlier change here, or a pre-image, had it".to_owned());
        }
        let remote = route.steps.iter().enumerate().filter(|(_, step)| step.server().is_some() && !is_excluded);
        let skipped = "was not called, and is taken to pass the event on unchanged";
        notes.extend(remote.map(|(at, step)| format!("step {} ({}) {skipped}", at + 1, step.name())));
        processed = results;
    }
    let (verdict, condition, detail) = match (fault, refusal) {
        (Some(fault), _) => ("failed", "", fault.to_string()),
        (None, Some((condition, detail))) => ("turned_away", condition, detail),
        (None, None) => ("matched", "", String::new()),
    };
    let (route, verdict, condition) = (route.name.clone(), verdict.to_owned(), condition.to_owned());
    (RouteVerdict { route, verdict, condition, detail, notes, sinks: Vec::new() }, processed)
}

/// The kind of event as which the route would get the whole document.
fn present_op(route: &Route) -> Op {
    [Op::Read, Op::Insert, Op::Replace, Op::Update].into_iter().find(|op| route.matcher.has_op(*op)).unwrap_or(Op::Read)
}

fn shortened(json: &[u8]) -> String {
    let text = String::from_utf8_lossy(&json[..json.len().min(MAX_JSON_BYTES)]);
    if json.len() > MAX_JSON_BYTES { format!("{text}…") } else { text.into_owned() }
}
