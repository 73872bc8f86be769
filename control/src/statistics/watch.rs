//! `POST /request/db` and `GET /request/view`: what a `stats` sink's route watches.

use axum::{
    Json,
    body::Bytes,
    extract::{Query, State},
};
use opgate_bus::Fault;
use opgate_config::Plan;
use opgate_proto::bus::Watched;
use tonic::Status;

use super::{
    Counting,
    http::{Choice, text},
};
use crate::{Control, json::Refusal, unavailable};

/// Adds a namespace to the route. Replies as [`view`] does, once a write to the namespace will be counted.
pub async fn add(
    State(control): State<Control>,
    choice: Query<Choice>,
    body: Bytes,
) -> Result<Json<Vec<String>>, Refusal> {
    let (deployed, namespace) = (control.deployed().await?, text(body)?.trim().to_owned());
    let route = &Counting::named(&deployed.plan, &choice.route)?.route.id;
    let is_new = |plan: &Plan| plan.clone().watch(route, &namespace);
    is_new(&deployed.plan).map_err(|error| Status::invalid_argument(format!("the body: {error:.300}")))?;
    let revision = control.bus.amend(|current, record| {
        if is_new(&current.plan).map_err(Fault::new)? {
            record.watched.push(Watched { route: route.clone(), namespace: namespace.clone() });
            record.revision += 1;
        }
        Ok(())
    });
    let revision = revision.await.map_err(unavailable)?;
    if let Some(pending) = control.wait_in_force(revision).await?.first() {
        return Err(Status::unavailable(format!("it is stored, but not in force yet: {pending}")).into());
    }
    view(State(control), choice).await
}

pub async fn view(State(control): State<Control>, choice: Query<Choice>) -> Result<Json<Vec<String>>, Refusal> {
    let deployed = control.deployed().await?;
    let listed = Counting::named(&deployed.plan, &choice.route)?.route.matcher.listed().map(ToString::to_string);
    Ok(Json(listed.map(|name| name.strip_suffix(".*").map(String::from).unwrap_or(name)).collect()))
}
