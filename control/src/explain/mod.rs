//! `opgate explain`: what each route makes of one document's changes, and what became of them. It only reads.
//!
//! - `read` gets the changes from the oplog, and the document as it is now.
//! - `verdicts` takes each through today's match, steps and sinks.
//! - `traces` finds what did happen: attempts, dead letters, and the queues that have yet to get past it.

mod read;
mod traces;
mod verdicts;

use std::sync::Arc;

use futures::{StreamExt, stream, stream::BoxStream};
use opgate_bus::Deployed;
use opgate_config::{NamespacePattern, Route, Source};
use opgate_event::Doc;
use opgate_proto::v1::{ExplainRequest, ExplainResponse};
use tokio::sync::{Semaphore, mpsc};
use tonic::Status;

use self::{traces::Traces, verdicts::Judge};
use crate::{Control, arguments, deliveries::document_keys, unavailable, unknown};

/// Each holds a thread and scans the oplog.
const MOST_AT_ONCE: usize = 8;

/// A checked request.
struct Question {
    deployed: Arc<Deployed>,
    pattern: NamespacePattern,
    db: String,
    collection: String,
    /// `{_id: …}` for each value that the id may mean.
    keys: Vec<Doc>,
    /// Epoch milliseconds.
    since: Option<i64>,
    /// Empty for every source.
    source: String,
}

struct Replies(mpsc::Sender<Result<ExplainResponse, Status>>);

impl Control {
    pub(crate) async fn explain(
        &self,
        request: ExplainRequest,
    ) -> Result<BoxStream<'static, Result<ExplainResponse, Status>>, Status> {
        static RUNNING: Semaphore = Semaphore::const_new(MOST_AT_ONCE);
        let question = Question::read(request, self.deployed().await?)?;
        let busy = |_| Status::resource_exhausted(format!("{MOST_AT_ONCE} explains are running; wait for one to end"));
        let permit = RUNNING.try_acquire().map_err(busy)?;
        let ((sender, mut receiver), control) = (mpsc::channel(1), self.clone());
        // On a thread of its own, since a preview cannot move between threads and a regular expression may be slow.
        tokio::task::spawn_blocking(move || {
            let (replies, _permit) = (Replies(sender), permit);
            tokio::runtime::Handle::current().block_on(async {
                let answer = async {
                    if let Err(status) = control.answer(&question, &replies).await {
                        drop(replies.0.send(Err(status)).await);
                    }
                };
                tokio::select! {
                    () = answer => {}
                    () = replies.0.closed() => {}
                    () = control.bus.shutdown().cancelled() => {}
                }
            });
        });
        let stopping = self.bus.shutdown().clone();
        let stopped = stream::once(async move { stopping.is_cancelled() })
            .filter_map(async |is_stopping| is_stopping.then(|| Err(Status::unavailable("Opgate is stopping"))));
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).chain(stopped).boxed())
    }

    async fn answer(&self, question: &Question, replies: &Replies) -> Result<(), Status> {
        let Question { deployed, db, collection, .. } = question;
        let revision = deployed.revision();
        let preface = "which may not be the one that a change met; nothing is sent";
        replies.note(format!("judged by today's config (revision {revision}), {preface}")).await;
        let is_asked = |source: &&Source| question.source.is_empty() || source.name == question.source;
        let mut sources = Vec::from_iter(deployed.plan.sources.iter().filter(is_asked));
        sources.retain(|source| question.routes(source).next().is_some());
        if sources.is_empty() {
            replies.note(format!("no route's `namespace` includes {db}.{collection}, so nothing fires for it")).await;
        }
        for source in sources {
            let found = read::document(question, source, replies).await?;
            let mut traces = Traces::collect(&self.bus, question, source, &found.changes).await.map_err(unavailable)?;
            for doubt in &traces.doubts {
                replies.note(doubt.clone()).await;
            }
            let mut judge = Judge::open(question, source, &found).await.map_err(unavailable)?;
            let past = found.changes.iter().map(|change| (&change.event, Some(change)));
            for (event, change) in past.chain(found.now.iter().map(|event| (event, None))) {
                let history = change.map(|change| (&self.bus, &mut traces, change));
                let change = judge.explain(event, history).await.map_err(unavailable)?;
                replies.send(ExplainResponse { change: Some(change), ..ExplainResponse::default() }).await;
            }
            if found.is_dropped {
                replies.note(format!("the `pipeline` of `{}` drops the document as it is now", source.name)).await;
            } else if found.now.is_empty() {
                replies.note(format!("{db}.{collection} of `{}` has no such document now", source.name)).await;
            }
        }
        Ok(())
    }
}

impl Question {
    fn read(request: ExplainRequest, deployed: Arc<Deployed>) -> Result<Self, Status> {
        let ExplainRequest { namespace, id, since, source } = request;
        let invalid = || Status::invalid_argument("invalid namespace: name one collection, as in `shop.orders`");
        let pattern: NamespacePattern = namespace.parse().map_err(|_| invalid())?;
        let (db, collection) = pattern.db().zip(pattern.collection()).ok_or_else(invalid)?;
        let (db, collection) = (db.to_owned(), collection.to_owned());
        if !source.is_empty() && deployed.plan.source(&source).is_none() {
            return Err(unknown("source", &source, deployed.plan.sources.iter().map(|source| source.name.as_str())));
        }
        let since = (!since.is_empty()).then(|| arguments::time("--since", &since)).transpose()?;
        Ok(Self { deployed, pattern, db, collection, keys: document_keys(&[id])?, since, source })
    }

    /// The source's routes that cover the namespace, in order, with their indexes in the plan.
    fn routes<'q>(&'q self, source: &'q Source) -> impl Iterator<Item = (usize, &'q Route)> {
        let routes = self.deployed.plan.routes.iter().enumerate();
        routes.filter(|(_, route)| route.source == source.name && route.matcher.covers(&self.db, &self.collection))
    }
}

impl Replies {
    async fn send(&self, reply: ExplainResponse) {
        drop(self.0.send(Ok(reply)).await);
    }

    async fn note(&self, note: String) {
        self.send(ExplainResponse { note, ..ExplainResponse::default() }).await;
    }
}
