//! A server that checks AWS signatures: SeaweedFS's S3 gateway.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, free_port, http, programs};

const SEAWEEDFS_VERSION: &str = "4.18";

pub struct S3 {
    _process: Process,
    _directory: TempDir,
    port: u16,
    filer_port: u16,
}

impl S3 {
    pub const KEY_ID: &str = "AKIAOPGATETEST";
    pub const SECRET: &str = "a-secret/for+tests";

    pub fn install() -> PathBuf {
        programs::conda("seaweedfs", SEAWEEDFS_VERSION).join("bin/weed")
    }

    /// With one empty bucket.
    pub async fn start(bucket: &str) -> Self {
        let directory = tempfile::Builder::new().prefix("opgate-s3-").tempdir().unwrap();
        let (port, filer_port) = (free_port(), free_port());
        let mut command = Command::new(Self::install());
        command.args([
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
        ]);
        command.args(["-dir=.", "-master.volumeSizeLimitMB=8", "-volume.max=32", "-volume.minFreeSpace=0"]);
        command.args([format!("-s3.port={port}"), format!("-filer.port={filer_port}")]);
        for name in
            ["master.port", "volume.port", "master.port.grpc", "volume.port.grpc", "filer.port.grpc", "s3.port.grpc"]
        {
            command.arg(format!("-{name}={}", free_port()));
        }
        command.current_dir(directory.path()).env("AWS_EC2_METADATA_DISABLED", "true");
        command.env("AWS_ACCESS_KEY_ID", Self::KEY_ID).env("AWS_SECRET_ACCESS_KEY", Self::SECRET);
        let process = Process::spawn("seaweedfs", command);
        // A bucket is a directory of the filer, which asks for no signature.
        let create = async || http().post(format!("http://127.0.0.1:{filer_port}/buckets/{bucket}/")).send().await;
        process.until("the bucket", async || create().await.is_ok_and(|reply| reply.status().is_success())).await;
        let unsigned = async || http().put(format!("http://127.0.0.1:{port}/{bucket}/unsigned")).send().await;
        process.until("the gateway", async || unsigned().await.is_ok_and(|reply| reply.status() == 403)).await;
        Self { _process: process, _directory: directory, port, filer_port }
    }

    /// Without a trailing slash.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// `path` is `bucket/key`, percent-encoded.
    pub async fn object(&self, path: &str) -> Option<String> {
        let reply = http().get(format!("http://127.0.0.1:{}/buckets/{path}", self.filer_port)).send().await.ok()?;
        reply.error_for_status().ok()?.text().await.ok()
    }
}
