//! MongoDB: the replica set that the tests share, or a deployment of one test's own.

mod launch;
mod proxy;
mod restore;
mod stand_in;

use bson::{Document, Timestamp, doc};
use mongodb::{Client, Database};
use tempfile::TempDir;

pub use launch::MongoOptions;
pub use stand_in::{ServerRules, StandIn};

use crate::process::Process;
use crate::{eventually, unique, until};

pub struct Mongo {
    uri: String,
    client: Client,
    servers: Vec<Server>,
    options: MongoOptions,
    data: Option<TempDir>,
}

struct Server {
    process: Process,
    host: String,
}

impl Mongo {
    /// The variable that names the shared replica set.
    pub const VARIABLE: &str = "OPGATE_TEST_MONGO_URI";

    pub async fn shared() -> Self {
        let uri = std::env::var(Self::VARIABLE)
            .unwrap_or_else(|_| panic!("{} is not set: run the tests with `cargo xtask e2e`", Self::VARIABLE));
        let client = Client::with_uri_str(&uri).await.unwrap();
        Self { uri, client, servers: Vec::new(), options: MongoOptions::default(), data: None }
    }

    /// A replica set of one member, unless the options say otherwise.
    pub fn private() -> MongoOptions {
        MongoOptions::default()
    }

    /// With every privilege, and with the CA file if it uses TLS.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// [`Self::uri`] for a client that does not know the private authority.
    pub fn uri_without_ca(&self) -> &str {
        self.uri.split("&tlsCAFile=").next().unwrap()
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// An empty database that no other test uses.
    pub fn database(&self) -> Database {
        self.client.database(&unique("test"))
    }

    /// Creates a user in `admin` with these (role, database) pairs, and gives its URI. Its password is `secret`.
    pub async fn user(&self, name: &str, roles: &[(&str, &str)]) -> String {
        let roles: Vec<_> = roles.iter().map(|(role, db)| doc! {"role": role, "db": db}).collect();
        self.admin(doc! {"createUser": name, "pwd": "secret", "roles": roles}).await;
        let address = self.uri.trim_start_matches("mongodb://").rsplit('@').next().unwrap();
        format!("mongodb://{name}:secret@{address}")
    }

    /// Runs a command on `admin`. Private servers take `configureFailPoint`.
    pub async fn admin(&self, command: Document) -> Document {
        self.client.database("admin").run_command(command).await.unwrap()
    }

    /// Epoch milliseconds. The clock that stamps the oplog may be some milliseconds behind the machine's until this has read it.
    pub async fn clock(&self) -> i64 {
        self.admin(doc! {"hello": 1}).await.get_datetime("localTime").unwrap().timestamp_millis()
    }

    /// A member of a private deployment, to kill, freeze or restart.
    pub fn member(&self, index: usize) -> &Process {
        &self.servers[index].process
    }

    /// A member's `127.0.0.1:port`. In a sharded deployment, member 0 is `mongos`.
    pub fn host(&self, index: usize) -> &str {
        &self.servers[index].host
    }

    /// A client of that member alone, without credentials.
    pub async fn direct(&self, index: usize) -> Client {
        self.options.direct(self.host(index)).await
    }

    /// Waits until the replica set has a primary, and says which member it is.
    pub async fn primary(&self) -> usize {
        eventually("a primary", async || {
            let hello = self.client.database("admin").run_command(doc! {"hello": 1}).await.ok()?;
            self.servers.iter().position(|server| hello.get_str("primary").is_ok_and(|host| host == server.host))
        })
        .await
    }

    /// Makes another member the primary.
    pub async fn step_down(&self) {
        let former = self.primary().await;
        let step_down = doc! {"replSetStepDown": 3, "secondaryCatchUpPeriodSecs": 2};
        until("another primary", async || {
            // Refused while no secondary has caught up.
            self.client.database("admin").run_command(step_down.clone()).await.ok();
            self.primary().await != former
        })
        .await;
    }

    /// Writes to the database `filler` until everything now in the oplog is gone from it. Needs `tiny_oplog`.
    /// Of a sharded cluster it rolls the oplog of `shard1`.
    pub async fn roll_oplog(&self) {
        let mut holder = self.client.clone();
        if self.admin(doc! {"hello": 1}).await.get_str("msg").is_ok_and(|message| message == "isdbgrid") {
            self.admin(doc! {"enableSharding": "filler", "primaryShard": "shard1"}).await;
            holder = self.direct(2).await;
        }
        let newest = oplog_end(&holder, -1).await.expect("an oplog");
        let filler = self.client.database("filler").collection::<Document>("filler");
        until("the oplog to roll", async || {
            for _ in 0..4 {
                filler.insert_one(doc! {"text": "x".repeat(100_000)}).await.unwrap();
            }
            // The oplog is cut only behind a checkpoint.
            self.admin(doc! {"fsync": 1}).await;
            oplog_end(&holder, 1).await.is_some_and(|oldest| oldest > newest)
        })
        .await;
    }
}

async fn oplog_end(client: &Client, direction: i32) -> Option<Timestamp> {
    let oplog = client.database("local").collection::<Document>("oplog.rs");
    let entry = oplog.find_one(doc! {}).sort(doc! {"$natural": direction}).projection(doc! {"ts": 1});
    entry.await.ok()??.get_timestamp("ts").ok()
}
