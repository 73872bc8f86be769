//! The HTTP routes of `stats` sinks: their counts, and what their routes watch.

use std::{collections::BTreeMap, fmt::Write};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use opgate_bus::Fault;
use opgate_config::Plan;
use opgate_mongo::statistics::Answer;
use opgate_proto::{
    bus::Watched,
    v1::{StatisticsFilter, StatisticsRequest},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tonic::Status;

use super::{Counting, question, size_name};
use crate::{Control, json::Refusal, unavailable};

pub fn routes(control: Control) -> Router {
    Router::new()
        .route("/statistics", post(count))
        .route("/statistics/{dimensions}", post(count))
        .route("/request/db", post(watch))
        .route("/request/view", get(view))
        .with_state(control)
}

/// The query string of every route.
#[derive(Deserialize)]
struct Choice {
    #[serde(default)]
    route: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Body {
    lower_time: Option<i64>,
    upper_time: Option<i64>,
    size: Option<String>,
    filter: Option<BTreeMap<String, Box<RawValue>>>,
    client: Option<Box<RawValue>>,
    clients: Option<Box<RawValue>>,
    profile: Option<Box<RawValue>>,
    profiles: Option<Box<RawValue>>,
}

async fn count(
    State(control): State<Control>,
    named: Option<Path<String>>,
    Query(Choice { route }): Query<Choice>,
    body: Bytes,
) -> Result<Response, Refusal> {
    let deployed = control.deployed().await?;
    let sink = Counting::named(&deployed.plan, &route)?;
    let known: Vec<_> = sink.dimensions().collect();
    let group_by = named.as_ref().map_or_else(|| known.clone(), |named| split(named, &known));
    let group_by = group_by.into_iter().map(String::from).collect();
    let request = StatisticsRequest { group_by, ..parse(&text(body)?)? };
    let asked = request.size.clone();
    let question = question::check(sink, request)?;
    let size = if asked.is_empty() { size_name(question.size) } else { asked };
    let rows = rows(&sink.answer(&question).await?, &question.group_by, &Vec::from_iter(sink.sums()), &size);
    Ok(([(CONTENT_TYPE, "application/json")], rows).into_response())
}

fn text(body: Bytes) -> Result<String, Status> {
    opgate_config::decode_text(body.into()).map_err(|_| Status::invalid_argument("the body is not UTF-8"))
}

/// Adds a namespace to the route. Replies as [`view`] does, once a write to the namespace will be counted.
async fn watch(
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

async fn view(State(control): State<Control>, choice: Query<Choice>) -> Result<Json<Vec<String>>, Refusal> {
    let deployed = control.deployed().await?;
    let listed = Counting::named(&deployed.plan, &choice.route)?.route.matcher.listed().map(ToString::to_string);
    Ok(Json(listed.map(|name| name.strip_suffix(".*").map(String::from).unwrap_or(name)).collect()))
}

fn parse(body: &str) -> Result<StatisticsRequest, Status> {
    let body = if body.trim().is_empty() { Ok(Body::default()) } else { serde_json::from_str(body) };
    let body = body.map_err(|error| Status::invalid_argument(format!("the body is not a query: {error:.300}")))?;
    let short = [("client", [body.client, body.clients]), ("deliveryprofile", [body.profile, body.profiles])];
    let short =
        short.map(|(name, given)| (name.to_owned(), given.iter().flatten().flat_map(|json| values(json)).collect()));
    let long = body.filter.into_iter().flatten().map(|(name, json)| (name, values(&json)));
    let filters = long.chain(short.into_iter().filter(|(_, values): &(_, Vec<_>)| !values.is_empty()));
    Ok(StatisticsRequest {
        lower_time: body.lower_time,
        upper_time: body.upper_time,
        size: body.size.unwrap_or_default(),
        filters: filters.map(|(dimension, values)| StatisticsFilter { dimension, values }).collect(),
        ..StatisticsRequest::default()
    })
}

/// The items of a list, or else the one value.
fn values(json: &RawValue) -> Vec<String> {
    let items = serde_json::from_str::<Vec<&RawValue>>(json.get()).unwrap_or_else(|_| vec![json]);
    items.into_iter().map(|item| item.get().to_owned()).collect()
}

/// Splits `a_b` into known dimensions, whose names may hold `_` themselves. If that fails, splits at every `_`.
fn split<'a>(named: &'a str, known: &[&'a str]) -> Vec<&'a str> {
    fn exactly<'a>(named: &str, known: &[&'a str]) -> Option<Vec<&'a str>> {
        if let Some(&whole) = known.iter().find(|name| **name == named) {
            return Some(vec![whole]);
        }
        known.iter().find_map(|&first| {
            let others: Vec<_> = known.iter().copied().filter(|name| *name != first).collect();
            Some([vec![first], exactly(named.strip_prefix(first)?.strip_prefix('_')?, &others)?].concat())
        })
    }
    exactly(named, known).unwrap_or_else(|| named.split('_').collect())
}

/// Labels are JSON already, and parsing them again would lose digits.
fn rows(answer: &Answer, dimensions: &[String], sums: &[&str], size: &str) -> String {
    let object = |labels: &Vec<String>| {
        let members = dimensions.iter().zip(labels).map(|(name, label)| format!("{}:{label}", Value::from(&**name)));
        members.collect::<Vec<_>>().join(",")
    };
    let (groups, size): (Vec<_>, _) = (answer.groups.iter().map(object).collect(), Value::from(size).to_string());
    let mut out = String::from("[");
    for (at, row) in answer.rows.iter().enumerate() {
        let (comma, slice, group, count) =
            (if at == 0 { "" } else { "," }, row.slice, &groups[row.group], row.totals.count);
        let _ = write!(out, r#"{comma}{{"slice":{slice},"size":{size},"group":{{{group}}},"count":{count}"#);
        if !sums.is_empty() {
            let members: Vec<_> =
                sums.iter().map(|name| format!("{}:{}", Value::from(*name), row.totals.sum(name))).collect();
            let _ = write!(out, r#","sums":{{{}}}"#, members.join(","));
        }
        out.push('}');
    }
    out + "]"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dimension_may_hold_the_separator() {
        let known = ["shop", "shop_id", "status"];
        assert_eq!(split("shop_id_status", &known), ["shop_id", "status"]);
        assert_eq!(split("shop_shop_id", &known), ["shop", "shop_id"]);
        assert_eq!(split("status_nope", &known), ["status", "nope"]);
    }
}
