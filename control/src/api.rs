//! `opgate.v1.Control`. Each method only passes its request to the module that does the work.

use futures::{StreamExt, stream::BoxStream};
use opgate_proto::v1::{self, control_server};
use tonic::{Request, Response, Status};

use crate::{Control, guard::Access, read_only};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl control_server::Control for Control {
    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        let sees_all = request.extensions().get::<Access>() == Some(&Access::Full);
        let status = self.status_with_storage().await?;
        Ok(Response::new(if sees_all { status } else { read_only::status(status) }))
    }

    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<v1::ApplyResponse> {
        // In a task of its own, so that a caller who hangs up leaves nothing half done.
        let control = self.clone();
        let applied = tokio::spawn(async move { control.apply(request.into_inner()).await }).await;
        applied.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }

    async fn show_config(&self, request: Request<v1::ShowConfigRequest>) -> Reply<v1::ShowConfigResponse> {
        self.show_config(request.into_inner()).await.map(Response::new)
    }

    type ExplainStream = Replies<v1::ExplainResponse>;

    async fn explain(&self, request: Request<v1::ExplainRequest>) -> Reply<Replies<v1::ExplainResponse>> {
        self.explain(request.into_inner()).await.map(Response::new)
    }

    async fn deliveries(&self, request: Request<v1::DeliveriesRequest>) -> Reply<v1::DeliveriesResponse> {
        self.deliveries(request.into_inner()).await.map(Response::new)
    }

    type ConfigHistoryStream = Replies<v1::ConfigRevision>;

    async fn config_history(&self, request: Request<v1::ConfigHistoryRequest>) -> Reply<Replies<v1::ConfigRevision>> {
        self.config_history(request.get_ref().limit).await.map(Response::new)
    }

    async fn rollback(&self, request: Request<v1::RollbackRequest>) -> Reply<v1::ApplyResponse> {
        let control = self.clone();
        let applied = tokio::spawn(async move { control.rollback(request.into_inner()).await }).await;
        applied.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
    }

    async fn pause(&self, request: Request<v1::RouteRequest>) -> Reply<v1::Empty> {
        self.set_paused(&request.get_ref().route, true).await.map(Response::new)
    }

    async fn pause_route(&self, request: Request<v1::RouteRequest>) -> Reply<v1::PauseResponse> {
        self.pause_route(&request.get_ref().route).await.map(Response::new)
    }

    async fn resume(&self, request: Request<v1::RouteRequest>) -> Reply<v1::Empty> {
        self.set_paused(&request.get_ref().route, false).await.map(Response::new)
    }

    async fn backfill(&self, request: Request<v1::RouteRequest>) -> Reply<v1::BackfillResponse> {
        self.backfill(&request.get_ref().route).await.map(Response::new)
    }

    async fn seek(&self, request: Request<v1::SeekRequest>) -> Reply<v1::Empty> {
        self.seek(request.into_inner()).await.map(Response::new)
    }

    type ReplayStream = Replies<v1::ReplayResponse>;

    async fn replay(&self, request: Request<v1::ReplayRequest>) -> Reply<Replies<v1::ReplayResponse>> {
        self.replay(request.into_inner()).await.map(Response::new)
    }

    async fn skip(&self, request: Request<v1::SkipRequest>) -> Reply<v1::SkipResponse> {
        self.skip(request.into_inner()).await.map(Response::new)
    }

    async fn count_dead_letters(&self, request: Request<v1::ListDeadLettersRequest>) -> Reply<v1::DeadLetterCounts> {
        self.count_letters(request.into_inner()).await.map(Response::new)
    }

    type ListDeadLettersStream = Replies<v1::DeadLetter>;

    async fn list_dead_letters(&self, request: Request<v1::ListDeadLettersRequest>) -> Reply<Replies<v1::DeadLetter>> {
        Ok(Response::new(self.list_letters(request.into_inner()).await?.boxed()))
    }

    async fn show_dead_letter(&self, request: Request<v1::ShowDeadLetterRequest>) -> Reply<v1::DeadLetter> {
        self.show_letter(&request.get_ref().id).await.map(Response::new)
    }

    async fn replay_dead_letters(&self, request: Request<v1::DeadLettersRequest>) -> Reply<v1::DeadLettersResponse> {
        self.replay_letters(request.into_inner()).await.map(Response::new)
    }

    async fn discard_dead_letters(&self, request: Request<v1::DeadLettersRequest>) -> Reply<v1::DeadLettersResponse> {
        self.discard_letters(request.into_inner()).await.map(Response::new)
    }

    type VerifyStream = Replies<v1::VerifyResponse>;

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> Reply<Replies<v1::VerifyResponse>> {
        crate::repair::verify(self, request.into_inner()).await.map(Response::new)
    }

    type ReindexStream = Replies<v1::ReindexResponse>;

    async fn reindex(&self, request: Request<v1::ReindexRequest>) -> Reply<Replies<v1::ReindexResponse>> {
        crate::repair::reindex(self, request.into_inner()).await.map(Response::new)
    }

    async fn sweep(&self, request: Request<v1::SweepRequest>) -> Reply<v1::SweepResponse> {
        crate::repair::sweep(self, request.into_inner()).await.map(Response::new)
    }

    async fn statistics(&self, request: Request<v1::StatisticsRequest>) -> Reply<v1::StatisticsResponse> {
        crate::statistics::query(&self.deployed().await?.plan, request.into_inner()).await.map(Response::new)
    }

    async fn list_statistics(&self, _: Request<v1::ListStatisticsRequest>) -> Reply<v1::ListStatisticsResponse> {
        Ok(Response::new(crate::statistics::list(&self.deployed().await?.plan)))
    }

    type TailStream = Replies<v1::TailResponse>;

    async fn tail(&self, request: Request<v1::TailRequest>) -> Reply<Replies<v1::TailResponse>> {
        self.tail(request.get_ref()).await.map(Response::new)
    }
}
