//! Answers questions about the counts of `stats` sinks.

mod counting;
mod http;
mod question;

use counting::{Counting, size_name};
pub use http::routes;
use opgate_config::Plan;
use opgate_mongo::statistics::{Answer, Row, unit};
use opgate_proto::v1::{ListStatisticsResponse, StatisticsRequest, StatisticsResponse, StatisticsRow, StatisticsSink};
use tonic::Status;

pub fn list(plan: &Plan) -> ListStatisticsResponse {
    let describe = |sink: Counting| StatisticsSink {
        route: sink.route.name.clone(),
        sink: sink.name.to_owned(),
        count: unit(sink.options.count).to_owned(),
        dimensions: sink.dimensions().map(String::from).collect(),
        sizes: sink.sizes().map(size_name).collect(),
        sums: sink.sums().map(String::from).collect(),
        timezone: sink.options.zone.iana_name().unwrap_or("UTC").to_owned(),
    };
    ListStatisticsResponse { sinks: Counting::all(plan).map(describe).collect() }
}

pub async fn query(plan: &Plan, request: StatisticsRequest) -> Result<StatisticsResponse, Status> {
    let sink = Counting::named(plan, &request.route)?;
    let question = question::check(sink, request)?;
    let Answer { groups, rows } = sink.answer(&question).await?;
    let row = |Row { slice, group, totals }| {
        let sums = sink.sums().map(|name| totals.sum(name).to_string()).collect();
        StatisticsRow { slice, group: groups[group].clone(), count: totals.count, sums }
    };
    let (rows, sums) = (rows.into_iter().map(row).collect(), sink.sums().map(String::from).collect());
    Ok(StatisticsResponse { size: size_name(question.size), rows, sums })
}
