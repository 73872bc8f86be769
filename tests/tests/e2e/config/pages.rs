//! Every config in examples/, the README and docs/ is valid, and gets no warning.

use std::path::{Path, PathBuf};

use opgate_config::{ConfigSource, Plan};
use opgate_tests::repository;

use super::opgate_in;

const SOURCE: &str = "sources: {shop: {uri: 'mongodb://localhost'}}";

fn files(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let visible = paths.filter(|path| !path.file_name().unwrap().to_string_lossy().starts_with('.'));
    let all = visible.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

/// A block with the parts that it leaves out filled in. None if it is some other YAML.
fn completed(block: &str) -> Option<String> {
    let lines = || block.lines().filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
    let margin = lines().map(|line| line.len() - line.trim_start().len()).min()?;
    let block = lines().map(|line| format!("{}\n", &line[margin..])).collect::<String>();
    let has = |key: &str| block.lines().any(|line| line.starts_with(&format!("{key}:")));
    let unless = |key, text: &str| if has(key) { String::new() } else { format!("{text}\n") };
    let under = |key: &str, text: &str| {
        format!("{key}\n{}", text.lines().map(|line| format!("  {line}\n")).collect::<String>())
    };
    match block.split([':', '\n']).next()? {
        "sources" | "routes" | "state" | "bus" => {
            Some(format!("{block}{}{}", unless("sources", SOURCE), unless("routes", "routes: []")))
        }
        "match" | "steps" | "sinks" => {
            let route = format!(
                "name: r\n{block}{}{}",
                unless("match", "match: {namespace: a.b}"),
                unless("sinks", "sinks: [log]")
            );
            completed(&under("routes:\n-", &route))
        }
        "- name" if block.contains("match:") => completed(&under("routes:", &block)),
        "- rest" | "- kafka" | "- nats" | "- elastic" | "- stats" | "- mongo" | "- log" => {
            completed(&under("sinks:", &block))
        }
        "- debounce" | "- timer" => completed(&under("steps:", &block)),
        "- transform" | "- map" | "- filter" | "- lookup" | "- call_once" | "- plugin" => {
            completed(&under("steps:", &block))
        }
        _ => None,
    }
}

#[tokio::test]
async fn every_example_is_valid() {
    let examples = files(&repository().join("examples"), "yaml");
    assert!(examples.len() >= 4);
    for path in examples {
        opgate_in(&repository(), &["validate", "--strict", "-c", path.to_str().unwrap()]).await.success();
    }
}

#[test]
fn every_config_on_a_page_is_valid() {
    let mut pages = [files(&repository().join("docs"), "md"), files(&repository().join("examples"), "md")].concat();
    pages.extend(Some(repository().join("README.md")).filter(|readme| readme.exists()));
    let (mut checked, mut wrong) = (0, Vec::new());
    for page in pages {
        let text = std::fs::read_to_string(&page).unwrap();
        for config in text.split("```yaml\n").skip(1).filter_map(|rest| completed(rest.split("```").next()?)) {
            let mut bundle = ConfigSource::from_text(page.display().to_string(), &config);
            // A page may name a script file that it does not show.
            let scripts = config.split([' ', '"', '\'', '}', ',', '\n']).filter(|word| word.ends_with(".js"));
            bundle.files = scripts.map(|name| (name.to_owned(), "x => x".to_owned())).collect();
            let said =
                Plan::check(&bundle).map_or_else(|problems| vec![problems.to_string()], |plan| plan.warnings.lines());
            wrong.extend(said.iter().map(|said| format!("{config}\n{said}")));
            checked += 1;
        }
    }
    assert!(checked >= 3 && wrong.is_empty(), "{}", wrong.join("\n\n"));
}
