//! `POST /statistics`, and `POST /statistics/<dim>[_<dim>…]`.

use std::{collections::BTreeMap, fmt::Write};

use axum::{
    Router,
    body::Bytes,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use opgate_mongo::statistics::Answer;
use opgate_proto::v1::{StatisticsFilter, StatisticsRequest};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tonic::Status;

use super::{Counting, question, watch};
use crate::{Control, json::Refusal};

pub fn routes(control: Control) -> Router {
    Router::new()
        .route("/statistics", post(count))
        .route("/statistics/{dimensions}", post(count))
        .route("/request/db", post(watch::add))
        .route("/request/view", get(watch::view))
        .with_state(control)
}

/// The query string of every route.
#[derive(Deserialize)]
pub struct Choice {
    #[serde(default)]
    pub route: String,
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
    let size = if asked.is_empty() { question::size_name(question.size) } else { asked };
    let rows = rows(&sink.answer(&question).await?, &question.group_by, &size);
    Ok(([(CONTENT_TYPE, "application/json")], rows).into_response())
}

pub fn text(body: Bytes) -> Result<String, Status> {
    opgate_config::decode_text(body.into()).map_err(|_| Status::invalid_argument("the body is not UTF-8"))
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
fn rows(answer: &Answer, dimensions: &[String], size: &str) -> String {
    let object = |labels: &Vec<String>| {
        let members = dimensions.iter().zip(labels).map(|(name, label)| format!("{}:{label}", Value::from(&**name)));
        members.collect::<Vec<_>>().join(",")
    };
    let (groups, size): (Vec<_>, _) = (answer.groups.iter().map(object).collect(), Value::from(size).to_string());
    let mut out = String::from("[");
    for (at, row) in answer.rows.iter().enumerate() {
        let (comma, slice, group, count) = (if at == 0 { "" } else { "," }, row.slice, &groups[row.group], row.count);
        let _ = write!(out, r#"{comma}{{"slice":{slice},"size":{size},"group":{{{group}}},"count":{count}}}"#);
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
