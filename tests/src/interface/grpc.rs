//! The services, messages and fields of `opgate.v1`, as gRPC reflection serves them.

use std::fs;
use std::process::Command;

use crate::{Opgate, output, programs};

/// Lines such as `grpc message Problem: string cause = 1`.
pub async fn describe(control: &Opgate) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let mut grpcurl = Command::new(programs::grpcurl());
    grpcurl.args(["-plaintext", "-proto-out-dir"]).arg(directory.path()).args([control.address(), "list"]);
    output(grpcurl).await.success();

    let mut lines = Vec::new();
    for file in fs::read_dir(directory.path().join("opgate/v1")).unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        // grpcurl prints one declaration on each line.
        let mut blocks = Vec::new();
        for line in text.lines().map(|line| line.split("//").next().unwrap_or_default().trim()) {
            if let Some(block) = line.strip_suffix(" {") {
                blocks.push(block);
            } else if line == "}" {
                blocks.pop();
            } else if let Some(declaration) = line.strip_suffix(';').filter(|_| !blocks.is_empty()) {
                // Options, such as `[deprecated = true]`, change nothing for a client.
                let declaration = declaration.split(" [").next().unwrap_or_default();
                lines.push(format!("grpc {}: {declaration}", blocks.join(", ")));
            }
        }
    }
    lines
}

/// The methods of `opgate.v1.Control`, from what [`describe`] gave.
pub fn control_methods(lines: &[String]) -> impl Iterator<Item = &str> {
    lines.iter().filter_map(|line| line.strip_prefix("grpc service Control: rpc ")?.split([' ', '(']).next())
}
