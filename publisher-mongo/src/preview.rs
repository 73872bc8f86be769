//! The `mongo` sink for the command line.

use bson::rawdoc;
use opgate_bus::Fault;
use opgate_config::{MongoMode, MongoSink, Pending, Preview, PreviewInput, SinkClient, SinkKind};
use opgate_event::{Doc, DocBuilder, Event, Value, id_text, json};
use opgate_mongo::CollectionKind;

use crate::{
    planner::{Planner, copy_of},
    refusal::outage,
    statement::{Kind, Statement},
    store,
    target::TargetTemplate,
};

pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    Some(Box::new(Client(kind.mongo_writes()?)))
}

struct Client<'a>(&'a MongoSink);

impl<'a> SinkClient<'a> for Client<'a> {
    fn preview(&self, PreviewInput { plan, event, finder, .. }: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        let options = self.0;
        Box::pin(async move {
            // A test needs no variables: one that is not set stands for its own name.
            let text = options.collection.text();
            let named = |_| text.expand(|(name, default)| Ok(default.unwrap_or(name).to_owned()));
            let template =
                TargetTemplate::parse(&text.resolve().or_else(named).map_err(Fault::new)?, &plan.state.database)?;
            let planned =
                Planner::with(template, options)?.plan(std::slice::from_ref(event), &finder).await?.remove(0)?;
            planned.iter().map(|statement| preview(&options.mode, statement, event)).collect()
        })
    }

    fn probe(&self) -> Option<Pending<'a, ()>> {
        Some(Box::pin(probe(self.0)))
    }
}

fn preview(mode: &MongoMode, statement: &Statement, event: &Event) -> Result<Preview, Fault> {
    let id = event.document_id().filter(|_| matches!(mode, MongoMode::Mirror { .. }));
    let body = match (id, statement.kind) {
        (_, Kind::Insert) => Some(statement.body.clone()),
        (Some(_), Kind::Delete) => None,
        (Some(id), Kind::Update) => copy_of(event, id)?,
        (None, _) => Some(as_written(statement)),
    };
    Ok(Preview {
        index: Some(statement.target.to_string()),
        id: id.map(id_text),
        body: body.map(|body| json::to_string(body.value(), json::Format::Plain).into()),
        removed: statement.kind == Kind::Delete,
        ..Preview::default()
    })
}

/// A statement with the keys that a script gives it.
fn as_written(statement: &Statement) -> Doc {
    let (mut written, flags) = (DocBuilder::new(), rawdoc! {"delete": true, "many": true});
    for (name, value) in statement.body.value().fields() {
        match name {
            b"q" => written.push("filter", value),
            b"u" => written.push("update", value),
            b"multi" => written.push("many", value),
            b"limit" => {
                let count = if value.as_i64() == Some(0) { 2 } else { 1 };
                Value::from(&*flags).fields().take(count).for_each(|(name, flag)| written.push(name, flag));
            }
            _ => written.push(name, value),
        }
    }
    written.finish().into()
}

async fn probe(options: &MongoSink) -> Result<(), Fault> {
    let mongo = store::connect(options, 0).await?;
    let Some(target) = TargetTemplate::new(&options.collection, "")?.fixed().transpose()? else { return Ok(()) };
    let collections = mongo.collections(&target.db).await.map_err(outage)?;
    if collections.iter().any(|found| found.name == target.collection && found.kind != CollectionKind::Collection) {
        let fault =
            Fault::new(format!("{target} is a view or a time-series collection, which a transaction cannot write to"));
        return Err(fault.fix("write to an ordinary collection"));
    }
    if options.mode != MongoMode::Insert {
        // It matches no document, but needs the privilege.
        let updates = [rawdoc! {"q": {"_id": {"$in": []}}, "u": {"$set": {"unused": 1}}}];
        let update = rawdoc! {"update": target.collection.as_str(), "updates": bson::RawArrayBuf::from_iter(updates)};
        mongo.command(&target.db, update).await.map_err(outage)?;
    }
    Ok(())
}
