//! Starting a private MongoDB deployment.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use bson::doc;
use mongodb::Client;

use super::{Mongo, Server};
use crate::{Authority, Process, free_port, programs};

#[derive(Default)]
pub struct MongoOptions {
    shape: Shape,
    version: Option<String>,
    auth: bool,
    tls: Option<Authority>,
    arguments: Vec<String>,
}

enum Shape {
    Standalone,
    ReplicaSet(usize),
    Sharded,
}

impl Default for Shape {
    fn default() -> Self {
        Self::ReplicaSet(1)
    }
}

impl MongoOptions {
    pub fn members(self, count: usize) -> Self {
        Self { shape: Shape::ReplicaSet(count), ..self }
    }

    pub fn standalone(self) -> Self {
        Self { shape: Shape::Standalone, ..self }
    }

    /// `mongos` in front of the shards `config` and `shard1`. Needs MongoDB 8, whose config server can be a shard.
    pub fn sharded(self) -> Self {
        Self { shape: Shape::Sharded, ..self }
    }

    /// A conda-forge version. By default `OPGATE_TEST_MONGO_VERSION`, or else the one that CI uses.
    pub fn version(self, version: &str) -> Self {
        Self { version: Some(version.to_owned()), ..self }
    }

    /// Demands credentials. The first user is `root`, with the password `secret`.
    pub fn auth(self) -> Self {
        Self { auth: true, ..self }
    }

    pub fn tls(self, authority: &Authority) -> Self {
        Self { tls: Some(authority.clone()), ..self }
    }

    /// An oplog of 1 MB, for [`Mongo::roll_oplog`].
    pub fn tiny_oplog(self) -> Self {
        self.arg("--oplogSize=1").arg("--syncdelay=1").arg("--setParameter=minSnapshotHistoryWindowInSeconds=1")
    }

    /// Another argument for each `mongod`, as `--name=value`.
    pub fn arg(mut self, argument: &str) -> Self {
        self.arguments.push(argument.to_owned());
        self
    }

    pub async fn start(self) -> Mongo {
        let data = tempfile::Builder::new().prefix("opgate-mongo-").tempdir().unwrap();
        let (servers, address) = match self.shape {
            Shape::Standalone => {
                let server = self.mongod(data.path(), &[]);
                self.wait_for(&server, "isWritablePrimary").await;
                let address = format!("{}/?directConnection=true", server.host);
                (vec![server], address)
            }
            Shape::ReplicaSet(members) => {
                let servers = self.replica_set(data.path(), "rs0", members, &[]).await;
                let hosts: Vec<_> = servers.iter().map(|server| server.host.as_str()).collect();
                let address = format!("{}/?replicaSet=rs0", hosts.join(","));
                (servers, address)
            }
            Shape::Sharded => {
                let servers = self.cluster(data.path()).await;
                let address = format!("{}/?directConnection=false", servers[0].host);
                (servers, address)
            }
        };
        self.create_root(&servers[0]).await;
        let credentials = if self.auth { "root:secret@" } else { "" };
        let uri = format!("mongodb://{credentials}{address}{}", self.tls_options());
        let client = Client::with_uri_str(&uri).await.unwrap();
        Mongo { uri, client, servers, options: self, data: Some(data) }
    }

    async fn replica_set(&self, data: &Path, name: &str, members: usize, role: &[&str]) -> Vec<Server> {
        let arguments = [&["--replSet", name, "--setParameter=periodicNoopIntervalSecs=1"], role].concat();
        let servers: Vec<_> = (0..members).map(|_| self.mongod(data, &arguments)).collect();
        self.initiate(name, &servers).await;
        servers
    }

    pub(super) async fn initiate(&self, name: &str, servers: &[Server]) {
        for server in servers {
            self.wait_for(server, "isreplicaset").await;
        }
        let hosts: Vec<_> =
            servers.iter().zip(0..).map(|(server, id)| doc! {"_id": id, "host": &server.host}).collect();
        let settings = doc! {"electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500};
        let config = doc! {"_id": name, "members": hosts, "settings": settings};
        let first = self.direct(&servers[0].host).await.database("admin");
        first.run_command(doc! {"replSetInitiate": config}).await.unwrap();
        let elected =
            async || first.run_command(doc! {"hello": 1}).await.is_ok_and(|hello| hello.contains_key("primary"));
        servers[0].process.until("an election", elected).await;
        if servers.len() == 1 {
            self.wait_for(&servers[0], "isWritablePrimary").await;
        }
    }

    pub(super) async fn create_root(&self, server: &Server) {
        if self.auth {
            let root = doc! {"createUser": "root", "pwd": "secret", "roles": ["root"]};
            self.direct(&server.host).await.database("admin").run_command(root).await.unwrap();
        }
    }

    async fn cluster(&self, data: &Path) -> Vec<Server> {
        let (config, shard) = tokio::join!(
            self.replica_set(data, "config0", 1, &["--configsvr"]),
            self.replica_set(data, "shard1", 1, &["--shardsvr"])
        );
        let router = self.server("mongos", data, |command, _| {
            command.arg(format!("--configdb=config0/{}", config[0].host));
        });
        self.wait_for(&router, "isWritablePrimary").await;
        let admin = self.direct(&router.host).await.database("admin");
        admin.run_command(doc! {"transitionFromDedicatedConfigServer": 1}).await.unwrap();
        admin.run_command(doc! {"addShard": format!("shard1/{}", shard[0].host), "name": "shard1"}).await.unwrap();
        [router].into_iter().chain(config).chain(shard).collect()
    }

    fn mongod(&self, data: &Path, role: &[&str]) -> Server {
        self.server("mongod", data, |command, port| {
            let directory = data.join(port.to_string());
            std::fs::create_dir(&directory).unwrap();
            command.arg("--dbpath").arg(directory).args(role).args(&self.arguments);
            if !self.arguments.iter().any(|argument| argument.starts_with("--wiredTigerCacheSizeGB")) {
                command.arg("--wiredTigerCacheSizeGB=1");
            }
        })
    }

    fn server(&self, program: &str, data: &Path, configure: impl FnOnce(&mut Command, u16)) -> Server {
        let version = self.version.clone().or_else(|| std::env::var("OPGATE_TEST_MONGO_VERSION").ok());
        let prefix = programs::conda("mongodb", version.as_deref().unwrap_or(programs::MONGODB_VERSION));
        let port = free_port();
        let mut command = Command::new(prefix.join("bin").join(program));
        command.args(["--bind_ip=127.0.0.1", "--nounixsocket", "--quiet", &format!("--port={port}")]);
        command.args(["--setParameter=enableTestCommands=1", "--setParameter=diagnosticDataCollectionEnabled=false"]);
        if self.auth {
            let key = data.join("key");
            if !key.exists() {
                std::fs::write(&key, "opgatetestkey").unwrap();
                std::fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
            }
            command.arg("--keyFile").arg(key);
        }
        if let Some(authority) = &self.tls {
            command.args(["--tlsMode=requireTLS", "--tlsAllowConnectionsWithoutCertificates"]);
            command.args([
                "--tlsCAFile",
                &authority.ca_file(),
                "--tlsCertificateKeyFile",
                &authority.file("server.pem"),
            ]);
        }
        configure(&mut command, port);
        Server { process: Process::spawn(program, command), host: format!("127.0.0.1:{port}") }
    }

    /// Waits until this field of the server's `hello` is true.
    pub(super) async fn wait_for(&self, server: &Server, field: &str) {
        server.process.until("its port", async || tokio::net::TcpStream::connect(&server.host).await.is_ok()).await;
        let admin = self.direct(&server.host).await.database("admin");
        let hello = async || admin.run_command(doc! {"hello": 1}).await.unwrap_or_default();
        server.process.until(field, async || hello().await.get_bool(field).unwrap_or(false)).await;
    }

    pub(super) async fn direct(&self, host: &str) -> Client {
        Client::with_uri_str(format!("mongodb://{host}/?directConnection=true{}", self.tls_options())).await.unwrap()
    }

    fn tls_options(&self) -> String {
        self.tls.as_ref().map(|authority| format!("&tls=true&tlsCAFile={}", authority.ca_file())).unwrap_or_default()
    }
}
