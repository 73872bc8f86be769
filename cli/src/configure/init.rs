//! `opgate init`

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, bail};

pub fn run(path: &Path) -> anyhow::Result<ExitCode> {
    let name = path.display();
    match File::create_new(path).and_then(|mut file| file.write_all(include_bytes!("starter.yaml"))) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} already exists and was left as it is; name another file with `-c FILE`")
        }
        written => written.with_context(|| format!("cannot write {name}"))?,
    }
    crate::print(&format!("Wrote {name}. Set its `uri` and `namespace`, then: opgate run -c {name}\n"))?;
    Ok(ExitCode::SUCCESS)
}
