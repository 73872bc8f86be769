//! Snapshots of a private deployment's disks, and starting it again from one or from nothing.

use std::path::{Path, PathBuf};

use bson::doc;
use mongodb::Client;
use tempfile::TempDir;

use super::{Mongo, Server};

impl Mongo {
    /// Copies every member's data at one instant, as a disk snapshot does. The deployment goes on running.
    pub async fn snapshot(&self) -> TempDir {
        self.admin(doc! {"fsync": 1}).await;
        let snapshot = tempfile::Builder::new().prefix("opgate-snapshot-").tempdir().unwrap();
        self.servers.iter().for_each(|server| server.process.freeze());
        for (server, directory) in self.directories() {
            copy(&directory, &snapshot.path().join(server.port()));
        }
        self.servers.iter().for_each(|server| server.process.thaw());
        snapshot
    }

    /// Kills every member, and starts it on the snapshot's data. Only for replica sets and shards of one member.
    pub async fn restore(&self, snapshot: &TempDir) {
        self.servers.iter().for_each(|server| server.process.kill());
        // A server that is back within the same second would give new entries the very times of those that it lost.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        for (server, directory) in self.directories() {
            std::fs::remove_dir_all(&directory).unwrap();
            copy(&snapshot.path().join(server.port()), &directory);
        }
        self.restart().await;
    }

    /// Kills every member, and starts it again. Only for replica sets and shards of one member.
    pub async fn restart(&self) {
        self.servers.iter().for_each(|server| server.process.restart());
        for server in &self.servers {
            self.options.wait_for(server, "isWritablePrimary").await;
        }
        // A new primary refuses a client's signed cluster time until it has loaded the keys to check it with.
        crate::until("the signing keys", async || self.client.list_database_names().await.is_ok()).await;
    }

    /// Replaces a replica set by an empty one with the same name and addresses. Earlier clients cannot use it.
    pub async fn rebuild(&mut self) {
        for (server, directory) in self.directories() {
            server.process.kill();
            std::fs::remove_dir_all(&directory).unwrap();
            std::fs::create_dir(&directory).unwrap();
            server.process.restart();
        }
        self.options.initiate("rs0", &self.servers).await;
        self.options.create_root(&self.servers[0]).await;
        self.client = Client::with_uri_str(&self.uri).await.unwrap();
    }

    /// `mongos` has none.
    fn directories(&self) -> impl Iterator<Item = (&Server, PathBuf)> {
        let data = self.data.as_ref().expect("a private deployment").path();
        self.servers.iter().map(|server| (server, data.join(server.port()))).filter(|(_, directory)| directory.exists())
    }
}

impl Server {
    fn port(&self) -> &str {
        self.host.rsplit(':').next().unwrap()
    }
}

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let name = entry.file_name();
        if entry.file_type().unwrap().is_dir() {
            copy(&entry.path(), &to.join(name));
        // These are 100 MB each, and empty.
        } else if !name.to_string_lossy().starts_with("WiredTigerPreplog") {
            std::fs::copy(entry.path(), to.join(name)).unwrap();
        }
    }
}
