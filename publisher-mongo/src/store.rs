//! Where a sink keeps its position: beside its writes, since a transaction cannot span two deployments.

use bson::{Document, doc};
use opgate_bus::Fault;
use opgate_config::{MongoSink, Plan, Route};
use opgate_mongo::{
    Mongo,
    exactly_once::{self, SinkStore},
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    mirror::{JOURNAL, LISTED},
    refusal::outage,
};

pub type Session = exactly_once::Session<Store>;

pub struct Store {
    mongo: Mongo,
    database: String,
    prefix: String,
    is_mirror: bool,
}

pub async fn open(plan: &Plan, route: &Route, sink_id: &str, options: &MongoSink) -> Result<Session, Fault> {
    // A route is known by its sessions, so the driver must never hand one of them to another route.
    let owner = if route.may_see_own_writes() { xxh3_64(route.id.as_bytes()) } else { 0 };
    let mongo = connect(options, owner).await?;
    let prefix = format!("mongo.{}.{sink_id}", route.id);
    let store = Store { mongo, database: plan.state.database.clone(), prefix, is_mirror: options.is_mirror() };
    Session::open(store).await.map_err(outage)
}

/// Fails if the deployment has no transactions.
pub async fn connect(options: &MongoSink, owner: u64) -> Result<Mongo, Fault> {
    let uri = options.uri.resolve().map_err(Fault::new)?;
    let mongo = opgate_mongo::connect_writer(&uri, owner).await?;
    let hello = mongo.command("admin", bson::rawdoc! {"hello": 1}).await.map_err(outage)?;
    if hello.get_str("setName").is_err() && !hello.get_str("msg").is_ok_and(|message| message == "isdbgrid") {
        return Err(Fault::new("the sink's MongoDB is a standalone server, which has no transactions").fix(
            "make it a replica set (one member is enough): start mongod with `--replSet rs0`, then run `rs.initiate()`",
        ));
    }
    Ok(mongo)
}

impl SinkStore for Store {
    fn mongo(&self) -> &Mongo {
        &self.mongo
    }

    fn database(&self) -> &str {
        &self.database
    }

    fn collection(&self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    fn indexes(&self) -> Vec<(String, Vec<Document>)> {
        let index = |part, field: &str| (self.collection(part), vec![doc! {"key": {field: 1}, "name": field}]);
        if self.is_mirror {
            vec![index(JOURNAL, "target"), (self.collection(LISTED), vec![doc! {"key": {"_id": 1}, "name": "_id_"}])]
        } else {
            Vec::new()
        }
    }
}
