//! What is installed beside the binaries. `cargo xtask dist` and `cargo xtask compose` try the installations themselves.

mod tutorial;

use std::process::Command;

use opgate_tests::{binaries, opgate, output, programs, repository};

#[tokio::test]
async fn bash_completes_a_command() {
    let script = output(opgate(&["completions", "bash"])).await.success().stdout;
    let ask = "COMP_WORDS=(opgate dead); COMP_CWORD=1; _opgate opgate dead opgate; echo ${COMPREPLY[@]}";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{script}\n{ask}")).unwrap();
    assert_eq!(programs::run(Command::new("bash").arg(file.path())), "dead-letters\n");
}

#[tokio::test]
async fn the_systemd_unit_gives_flags_that_exist() {
    let unit = std::fs::read_to_string(repository().join("deploy/systemd/opgate.service")).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/opgate ")).unwrap();
    output(opgate(&line.split(' ').chain(["--help"]).collect::<Vec<_>>())).await.success();
}

#[tokio::test]
async fn the_image_holds_every_binary_and_the_compose_config_is_valid() {
    let dockerfile = std::fs::read_to_string(repository().join("Dockerfile")).unwrap();
    for binary in binaries() {
        assert!(dockerfile.split_whitespace().any(|word| word == binary), "the Dockerfile lacks {binary}");
    }
    let config = repository().join("deploy/compose/opgate.yaml");
    output(opgate(&["validate", "-c", config.to_str().unwrap()])).await.success();
}
