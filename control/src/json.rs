//! The same API as `POST /api/<Method>`, for the console. A stream comes as JSON lines.

use std::convert::Infallible;

use axum::{
    Extension, Json, Router,
    body::{Body, Bytes},
    extract::{Path, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use futures::{Stream, StreamExt};
use opgate_proto::v1::{StatusRequest, control_server::Control as Api};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tonic::{Code, Request, Status};

use crate::{Control, guard::Access};

pub(crate) fn routes(control: Control) -> Router {
    let handler =
        async |State(control), Extension(access): Extension<Access>, Path(method): Path<String>, body: Bytes| {
            call(&control, access, &method, &body).await.unwrap_or_else(|status| refusal(&status))
        };
    Router::new().route("/api/{method}", post(handler)).with_state(control)
}

async fn call(control: &Control, access: Access, method: &str, body: &[u8]) -> Result<Response, Status> {
    Ok(match method {
        "Status" => {
            let mut request = parse::<StatusRequest>(body)?;
            request.extensions_mut().insert(access);
            one(Api::status(control, request).await?)
        }
        "Explain" => lines(Api::explain(control, parse(body)?).await?),
        "Deliveries" => one(Api::deliveries(control, parse(body)?).await?),
        "ShowConfig" => one(Api::show_config(control, parse(body)?).await?),
        "ConfigHistory" => lines(Api::config_history(control, parse(body)?).await?),
        "Rollback" => one(Api::rollback(control, parse(body)?).await?),
        "Apply" => one(Api::apply(control, parse(body)?).await?),
        "Pause" => one(Api::pause(control, parse(body)?).await?),
        "PauseRoute" => one(Api::pause_route(control, parse(body)?).await?),
        "Replay" => lines(Api::replay(control, parse(body)?).await?),
        "Skip" => one(Api::skip(control, parse(body)?).await?),
        "CountDeadLetters" => one(Api::count_dead_letters(control, parse(body)?).await?),
        "Resume" => one(Api::resume(control, parse(body)?).await?),
        "Backfill" => one(Api::backfill(control, parse(body)?).await?),
        "Seek" => one(Api::seek(control, parse(body)?).await?),
        "Verify" => lines(Api::verify(control, parse(body)?).await?),
        "Reindex" => lines(Api::reindex(control, parse(body)?).await?),
        "Sweep" => one(Api::sweep(control, parse(body)?).await?),
        "ListDeadLetters" => lines(Api::list_dead_letters(control, parse(body)?).await?),
        "ShowDeadLetter" => one(Api::show_dead_letter(control, parse(body)?).await?),
        "ReplayDeadLetters" => one(Api::replay_dead_letters(control, parse(body)?).await?),
        "DiscardDeadLetters" => one(Api::discard_dead_letters(control, parse(body)?).await?),
        "Statistics" => one(Api::statistics(control, parse(body)?).await?),
        "ListStatistics" => one(Api::list_statistics(control, parse(body)?).await?),
        "Tail" => lines(Api::tail(control, parse(body)?).await?),
        _ => return Err(Status::not_found("opgate.v1.Control has no such method")),
    })
}

fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<Request<T>, Status> {
    let message = if body.is_empty() { Ok(T::default()) } else { serde_json::from_slice(body) };
    message.map(Request::new).map_err(|error| Status::invalid_argument(format!("the body is not usable JSON: {error}")))
}

fn one(reply: tonic::Response<impl Serialize>) -> Response {
    Json(reply.into_inner()).into_response()
}

/// Streams JSON lines. An error in mid-stream becomes a last line, `{"error": …}`.
fn lines<T: Serialize>(reply: tonic::Response<impl Stream<Item = Result<T, Status>> + Send + 'static>) -> Response {
    let line = |item: Result<T, Status>| {
        let value = item.map_or_else(|status| json!({"error": status.message()}), |message| json!(message));
        Ok::<_, Infallible>(format!("{value}\n"))
    };
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(reply.into_inner().map(line))).into_response()
}

/// The error of a handler outside `/api`.
pub(crate) struct Refusal(Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        refusal(&self.0)
    }
}

pub(crate) fn refusal(status: &Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable | Code::DeadlineExceeded => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (code, Json(json!({"error": status.message()}))).into_response()
}
