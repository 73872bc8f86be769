//! A stand-in for each image that docker-compose.yml and the Dockerfile name, with the paths of the official one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use opgate_tests::programs::{self, MONGODB_VERSION, OPENSEARCH_VERSION};
use opgate_tests::{binaries, fixture};

use super::image::Image;

/// Each image's variable and name. One is made again only when its recipe has changed.
pub fn make() -> Result<Vec<(&'static str, String)>> {
    let sources = (include_str!("stand_ins.rs"), include_str!("image.rs"), MONGODB_VERSION, OPENSEARCH_VERSION);
    let collector = std::fs::read(fixture("stand-ins/collector.py"))?;
    let tag = BuildHasherDefault::<DefaultHasher>::new().hash_one((sources, collector));
    type Recipe = fn(&str) -> Result<()>;
    let recipes: [(&str, Recipe); 7] = [
        ("MONGO_IMAGE", mongo),
        ("NATS_IMAGE", nats),
        ("SEARCH_IMAGE", search),
        ("JAEGER_IMAGE", jaeger),
        ("PYTHON_IMAGE", |name| python()?.import(name, &[])),
        ("BASE_IMAGE", base),
        ("RUST_IMAGE", rust),
    ];
    let make = |(variable, recipe): (&'static str, Recipe)| {
        let name = format!("opgate-stand-in-{}:{tag:x}", variable.trim_end_matches("_IMAGE").to_lowercase());
        let exists = Command::new("docker").args(["image", "inspect", &name]).output().context("cannot run docker")?;
        if variable == "RUST_IMAGE" || !exists.status.success() {
            eprintln!("Making {name}");
            recipe(&name)?;
        }
        Ok((variable, name))
    };
    recipes.into_iter().map(make).collect()
}

fn mongo(name: &str) -> Result<()> {
    let image = Image::with("")?;
    image.program(&programs::conda("mongodb", MONGODB_VERSION).join("bin/mongod"), "/usr/bin/mongod")?;
    // conda-forge has no mongosh, and 5.0 is the last release with the shell before it.
    image.program(&programs::conda("mongodb", "5.0").join("bin/mongo"), "/usr/bin/mongosh")?;
    image.writable("/data/db")?;
    image.import(name, &[])
}

fn nats(name: &str) -> Result<()> {
    let (image, server) = (Image::with("wget")?, nats_server()?);
    image.file(&server, "/usr/local/bin/nats-server")?;
    image.libraries(&server)?;
    image.import(name, &[])
}

fn nats_server() -> Result<std::path::PathBuf> {
    programs::debian("nats-server", "nats-server");
    programs::on_path("nats-server").context("nats-server is missing")
}

fn search(name: &str) -> Result<()> {
    let image = Image::with("bash basename cat cp curl dirname env grep ls mkdir mktemp readlink sed uname")?;
    let (installed, home) = (programs::conda("opensearch", OPENSEARCH_VERSION), "/usr/share/opensearch");
    image.tree(&installed.join("lib"), "/opt/lib")?;
    for library in ["bin/java", "lib/server/libjvm.so"] {
        image.libraries(&installed.join("lib/jvm").join(library))?;
    }
    for part in ["agent", "bin", "config", "lib", "modules"] {
        image.tree(&installed.join("libexec/opensearch").join(part), format!("{home}/{part}"))?;
    }
    ["data", "extensions", "logs", "plugins"].iter().try_for_each(|part| image.writable(&format!("{home}/{part}")))?;
    // As in the official image, a variable with a dot in its name is a setting.
    let start = "cp -r config /tmp; export OPENSEARCH_PATH_CONF=/tmp/config
exec bash bin/opensearch -Enetwork.host=0.0.0.0 $(cat /proc/1/environ | sed -zn 's/^[a-z_]*[.].*/-E& /p' | sed 's/\\x0//g')";
    image.script("/start", start)?;
    let workdir = format!("WORKDIR {home}");
    image.import(name, &["USER 1000", &workdir, "ENV OPENSEARCH_JAVA_HOME=/opt/lib/jvm", r#"CMD ["/start"]"#])
}

fn jaeger(name: &str) -> Result<()> {
    let image = python()?;
    image.file(&fixture("stand-ins/collector.py"), "/collector.py")?;
    image.import(name, &[r#"CMD ["python3", "/collector.py"]"#])
}

fn python() -> Result<Image> {
    let (image, python) = (Image::with("wget")?, Path::new("/usr/bin/python3"));
    image.program(python, "/usr/bin/python3")?;
    let library = programs::run(Command::new(python).args(["-c", "import os; print(os.path.dirname(os.__file__))"]));
    image.tree(Path::new(library.trim()), library.trim())?;
    Ok(image)
}

fn base(name: &str) -> Result<()> {
    let image = Image::with("bash chown id mkdir")?;
    image.libraries(&programs::binary("opgate"))?;
    image.libraries(&nats_server()?)?;
    image.import(name, &[])
}

/// Its `cargo` compiles nothing: it puts the binaries under test where a build would leave them.
fn rust(name: &str) -> Result<()> {
    let image = Image::with("cp mkdir mv rm")?;
    for binary in binaries() {
        image.file(&programs::binary(&binary), format!("/built/{binary}"))?;
    }
    let certificates = "/etc/ssl/certs/ca-certificates.crt";
    image.file(Path::new(certificates), certificates)?;
    image.script("/usr/bin/cargo", "mkdir target; cp -r /built target/release")?;
    image.import(name, &["LABEL opgate-stand-in=build"])
}
