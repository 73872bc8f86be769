//! Generates the Rust types of every `.proto` file, with no need for `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=opgate");
    let public = protox::compile(files("opgate/v1")?, ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("public.bin"), public.encode_to_vec())?;
    tonic_prost_build::configure()
        .message_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]")
        .enum_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)] #[serde(rename_all = \"snake_case\")]")
        .compile_fds(public)?;
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(files("opgate/bus")?, ["."])?)?;
    Ok(())
}

fn files(folder: &str) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}
