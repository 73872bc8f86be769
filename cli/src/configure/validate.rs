//! `opgate validate` checks the config, and with `--connect` every server that it names. It writes nothing.

use std::{path::Path, process::ExitCode};

use futures::{FutureExt, future::LocalBoxFuture, future::join_all};
use opgate_bus::Fault;
use opgate_config::{ConfigSource, EnvString, Plan, Route, Server};
use opgate_mongo::Finding;
use opgate_publisher_rest::probe;
use opgate_service::Usage;

use super::sample::sample_source;

/// The name of what is checked, and the future that returns the findings.
type Check<'p> = (String, LocalBoxFuture<'p, Vec<Finding>>);

pub async fn run(path: &Path, connect: bool, strict: bool) -> anyhow::Result<ExitCode> {
    let plan = ConfigSource::read(path).and_then(|config| Plan::check(&config)).map_err(Usage::new)?;
    let (subjects, checks): (Vec<_>, Vec<_>) = if connect { checks(&plan) } else { Vec::new() }.into_iter().unzip();
    let mut results = join_all(checks).await;
    let mut of_config = plan.warnings.clone();
    // The sources' checks come first.
    for (source, findings) in plan.sources.iter().zip(&mut results) {
        if findings.iter().all(|finding| !finding.is_error) {
            let (missing, samples) = sample_source(&plan, source).await;
            findings.extend(missing);
            samples.iter().for_each(|sample| of_config.revise(sample));
        }
    }
    opgate_service::print_warnings(of_config.iter());
    let (mut failed, mut warnings) = (false, of_config.len());
    if !connect {
        for warning in uri_warnings(&plan) {
            eprintln!("warning: {warning}");
            warnings += 1;
        }
    }
    for (subject, findings) in subjects.iter().zip(results) {
        for Finding { is_error, cause, fix } in &findings {
            let (level, before_fix) = if *is_error { ("error", "\n  help: ") } else { ("warning", "; ") };
            eprintln!("{level}: {subject}: {cause}{}{fix}", if fix.is_empty() { "" } else { before_fix });
            warnings += usize::from(!is_error);
        }
        match findings.iter().any(|finding| finding.is_error) {
            true => failed = true,
            false => crate::print(&format!("ok: {subject}\n"))?,
        }
    }
    if failed {
        return Ok(ExitCode::FAILURE);
    }
    let count = |count, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    anyhow::ensure!(
        !strict || warnings == 0,
        "{} has {}, and --strict allows none",
        path.display(),
        count(warnings, "warning")
    );
    let (sources, routes) = (count(plan.sources.len(), "source"), count(plan.routes.len(), "route"));
    crate::print(&format!("{} is valid: {sources}, {routes}\n", path.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// Skips a connection string whose variables are not set.
fn uri_warnings(plan: &Plan) -> Vec<String> {
    let mut uris: Vec<_> = plan.sources.iter().map(|source| (format!("source {}", source.name), &source.uri)).collect();
    uris.extend(plan.state.uri.iter().map(|uri| ("the state database".to_owned(), uri)));
    for route in &plan.routes {
        for sink in &route.sinks {
            let subject = format!("sink {}/{}", route.name, sink.name);
            uris.extend(sink.kind.mongo_writes().map(|writes| (subject, &writes.uri)));
        }
    }
    let warning = |(subject, uri): (String, &EnvString)| {
        let error = opgate_mongo::check_uri(&uri.resolve().ok()?).err()?;
        Some(format!("{subject}: {error}"))
    };
    uris.into_iter().filter_map(warning).collect()
}

fn checks(plan: &Plan) -> Vec<Check<'_>> {
    let sources = plan
        .sources
        .iter()
        .map(|source| (format!("source {}", source.name), opgate_mongo::check_source(plan, source).boxed_local()));
    let state = plan.state.uri.iter().map(|uri| check("the state database".to_owned(), reach_state(uri)));
    sources.chain(state).chain(plan.routes.iter().flat_map(endpoints)).collect()
}

fn endpoints(route: &Route) -> Vec<Check<'_>> {
    let mut checks = Vec::new();
    for step in &route.steps {
        let subject = format!("step {} of route {}", step.name(), route.name);
        match step.server() {
            Some(Server::Http(url, tls)) => checks.push(check(subject, probe(url, tls))),
            Some(Server::Grpc(url)) => checks.push(check(subject, reach_plugin(url))),
            None => {}
        }
    }
    for sink in &route.sinks {
        let subject = format!("sink {}/{}", route.name, sink.name);
        match opgate_control::preview::client(&sink.kind) {
            Some(client) => checks.extend(client.probe().map(|attempt| check(subject, attempt))),
            None => checks.extend(sink.kind.probe().map(|result| check(subject, async { result }))),
        }
    }
    checks
}

fn check<'p>(subject: String, attempt: impl Future<Output = Result<(), Fault>> + 'p) -> Check<'p> {
    let finding =
        |fault: Fault| Finding { is_error: true, cause: fault.cause().to_owned(), fix: fault.remedy().to_owned() };
    (subject, attempt.map(move |result| result.err().map(finding).into_iter().collect()).boxed_local())
}

async fn reach_state(uri: &EnvString) -> Result<(), Fault> {
    let uri = uri.resolve().map_err(Fault::new)?;
    let reached = async { opgate_mongo::connect(&uri).await?.deployment().await.map(drop) };
    reached.await.map_err(Fault::from)
}

/// A gRPC server does not speak HTTP/1, so this shows only that the port is open.
async fn reach_plugin(written: &EnvString) -> Result<(), Fault> {
    let unreachable = |cause: &dyn std::fmt::Display| {
        Fault::new(format!("cannot connect to {}: {cause}", written.origin()))
            .fix("start the plugin, or correct its `url`")
    };
    let url = written.resolve().map_err(|error| unreachable(&error))?;
    let url = opgate_config::check_url(&url).map_err(|error| unreachable(&error))?;
    let address = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    let connected =
        tokio::time::timeout(std::time::Duration::from_secs(10), tokio::net::TcpStream::connect(address)).await;
    connected.map_err(|error| unreachable(&error))?.map(drop).map_err(|error| unreachable(&error))
}
