//! Live events for one caller, from a change stream of its own. `opgate tail --uri` runs the same code with no bus.

mod filter;
mod members;

use std::time::Duration;

use filter::Filter;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use opgate_config::{Plan, Source};
use opgate_event::{
    Event, Undecided,
    json::{self, Format},
};
use opgate_mongo::{Change, Changes, Error, ErrorKind, History, Mongo, Position, Watch};
use opgate_proto::v1::{TailRequest, TailResponse};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{Control, unknown};

pub type Replies = BoxStream<'static, Result<TailResponse, Status>>;

/// The limit on open tails. Each holds a connection to MongoDB and a few of its replies.
const MOST_TAILS: usize = 32;
const REOPEN_AFTER: Duration = Duration::from_secs(1);

/// Tails the deployment at `uri`.
pub async fn direct(uri: &str, request: &TailRequest) -> Result<Replies, Status> {
    let (filter, watch, after) = read(request)?;
    open(opgate_mongo::connect(uri).await.map_err(status)?, watch, after, filter).await
}

/// Warnings about likely mistakes in the request's query. An invalid query has none.
pub fn warnings(request: &TailRequest) -> Vec<String> {
    filter::query(&request.query).map(|(_, warnings)| warnings).unwrap_or_default()
}

impl Control {
    pub(crate) async fn tail(&self, request: &TailRequest) -> Result<Replies, Status> {
        static TAILS: Semaphore = Semaphore::const_new(MOST_TAILS);
        let (mut filter, watch, after) = read(request)?;
        let busy = |_| Status::resource_exhausted(format!("{MOST_TAILS} tails are open; close one, or use --uri"));
        let permit = TAILS.try_acquire().map_err(busy)?;
        let plan = &self.deployed().await?.plan;
        let source = source(plan, &request.source)?;
        let mut watch = Watch {
            state_database: plan.state.database.clone(),
            documents: source.documents,
            before: source.before,
            source: source.name.clone(),
            source_id: source.id.clone(),
            ..watch
        };
        filter.members.iter_mut().for_each(|members| members.source = Some(source.clone()));
        watch.prepare(source, false).await.map_err(status)?;
        let replies = open(opgate_mongo::connect_source(source).await.map_err(status)?, watch, after, filter).await?;
        let stopping = stream::once(async move {
            drop(permit);
            Err(Status::unavailable("Opgate is stopping; continue later with --after and the last cursor"))
        });
        Ok(replies.take_until(self.bus.shutdown().clone().cancelled_owned()).chain(stopping).boxed())
    }
}

fn read(request: &TailRequest) -> Result<(Filter, Watch, Option<Position>), Status> {
    let invalid = |what, cause: &dyn std::fmt::Display| Status::invalid_argument(format!("invalid {what}: {cause}"));
    let namespace = request.namespace.parse().map_err(|error| invalid("namespace", &error))?;
    let after = Some(&request.after).filter(|after| !after.is_empty()).map(|after| after.parse());
    let filter = Filter::new(request)?;
    let watch = Watch { raw: request.raw, ops: filter.needed_ops(), ..Watch::new("mongodb", vec![namespace]) };
    Ok((filter, watch, after.transpose().map_err(|error| invalid("--after", &error))?))
}

fn source<'p>(plan: &'p Plan, name: &str) -> Result<&'p Source, Status> {
    let names = plan.sources.iter().map(|source| source.name.as_str());
    match (&plan.sources[..], name) {
        ([only], "") => Ok(only),
        (_, "") => Err(Status::invalid_argument(format!("give --source: {}", names.collect::<Vec<_>>().join(" or ")))),
        _ => plan.source(name).ok_or_else(|| unknown("source", name, names)),
    }
}

async fn open(mongo: Mongo, watch: Watch, after: Option<Position>, filter: Filter) -> Result<Replies, Status> {
    let deployment = mongo.deployment().await.map_err(status)?;
    let position = after.map_or(Position::after(deployment.time), |after| after.no_later_than(&deployment));
    let changes = Some(Changes::open(&mongo, watch.clone(), Some(position.clone())).await.map_err(status)?);
    let next = async |mut tail: Tail| tail.next().await.map(|replies| Some((stream::iter(replies).map(Ok), tail)));
    let opened = TailResponse { warnings: filter.warnings.clone(), ..TailResponse::default() };
    let events =
        stream::try_unfold(Tail { mongo, watch, position, history: History::default(), changes, filter }, next)
            .try_flatten();
    Ok(stream::iter([Ok(opened)]).chain(events).boxed())
}

struct Tail {
    mongo: Mongo,
    watch: Watch,
    position: Position,
    history: History,
    /// None during an outage.
    changes: Option<Changes>,
    filter: Filter,
}

impl Tail {
    /// The next replies, often none. An outage is announced once, and waited out.
    async fn next(&mut self) -> Result<Vec<TailResponse>, Status> {
        let notice = |notice: String| vec![TailResponse { notice, ..TailResponse::default() }];
        let Some(changes) = &mut self.changes else {
            tokio::time::sleep(REOPEN_AFTER).await;
            let (position, history) = (self.position.clone(), self.history.clone());
            self.changes = match Changes::resume(&self.mongo, self.watch.clone(), position, history).await {
                Err(error) if error.kind == ErrorKind::Unavailable => return Ok(Vec::new()),
                opened => Some(opened.map_err(status)?),
            };
            return Ok(notice("MongoDB is back, and nothing was missed".to_owned()));
        };
        let read = async {
            let batch = changes.next().await?;
            Ok::<_, Error>((self.filter.prepare(&self.mongo, &batch.changes).await?, batch))
        };
        let (warning, mut batch) = match read.await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.changes = None;
                return Ok(notice(format!("waiting for MongoDB: {}", error.cause)));
            }
            batch => batch.map_err(status)?,
        };
        (self.position, self.history) = (batch.position, batch.history);
        let mut replies = warning.map(notice).unwrap_or_default();
        for change in &mut batch.changes {
            match self.filter.admits(&mut change.event)? {
                Ok(shown) => replies.extend(shown.then(|| reply(change))),
                Err(reason) => replies.extend(notice(left_out(&change.event, reason))),
            }
        }
        Ok(replies)
    }
}

fn left_out(event: &Event, reason: Undecided) -> String {
    let key = event.key.as_ref().map(|key| json::to_string(key.value(), Format::Plain)).unwrap_or_default();
    format!("warning: the {} of {key} is not shown, because {reason}; {}", event.op, reason.fix())
}

fn reply(change: &Change) -> TailResponse {
    let mut line = Vec::new();
    json::event(&mut line, &change.event, Format::Plain);
    line.pop();
    line.extend_from_slice(b",\"cursor\":");
    json::string(&mut line, &change.position.to_string());
    if let Some(raw) = &change.raw {
        line.extend_from_slice(b",\"raw\":");
        json::document(&mut line, raw, Format::Plain);
    }
    line.push(b'}');
    TailResponse { event: String::from_utf8_lossy(&line).into_owned(), ..TailResponse::default() }
}

fn status(error: Error) -> Status {
    match error.kind {
        ErrorKind::HistoryLost => Status::out_of_range(format!("{}; start again without --after", error.cause)),
        ErrorKind::Unavailable => Status::unavailable(format!("{}; check the URI and the server", error.cause)),
        _ => Status::failed_precondition(error.to_string()),
    }
}
