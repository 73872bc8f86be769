//! Opgate's own bus on a NATS that others run and use too.

mod certificates;
mod limits;
mod prefixes;

use std::collections::BTreeSet;

use opgate_tests::Nats;

async fn streams(nats: &Nats) -> BTreeSet<String> {
    let page = nats.monitor(0, "/jsz?streams=true").await.unwrap();
    let accounts = page["account_details"].as_array().into_iter().flatten();
    let streams = accounts.flat_map(|account| account["stream_detail"].as_array().into_iter().flatten());
    streams.map(|stream| stream["name"].as_str().unwrap().to_owned()).collect()
}
