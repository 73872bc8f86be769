//! Reads a sink, and the options of the `rest`, `stats` and `log` kinds.

use std::time::Duration;

use super::{
    Field, Fields,
    field::all,
    request,
    scalar::{self, UNKNOWN},
};
use crate::{
    AllowedHost, Count, Destination, EnvString, Format, Log, Rate, Rest, Sink, SinkKind, Stats,
    grammar::sink as grammar, signing_keys, sinks::elastic,
};

const MAX_DIMENSIONS: usize = 6;

/// `taken` holds the names of the route's earlier sinks.
pub fn sink(item: &Field, steps_relocate: bool, taken: &mut Vec<String>) -> Option<Sink> {
    let (options, beside) = item.kind(&grammar::SINK)?;
    let read = |section, kind: &dyn Fn(&Fields) -> Option<SinkKind>| {
        options.section(section).map(|fields| (kind(&fields), fields.given("name").cloned()))
    };
    let (kind, inner_name) = match options.key.as_str() {
        "rest" => read(&grammar::REST, &|fields| rest(fields).map(SinkKind::Rest)),
        "elastic" => read(&grammar::ELASTIC, &|fields| elastic::elastic(fields, steps_relocate).map(SinkKind::Elastic)),
        "stats" => read(&grammar::STATS, &|fields| stats(fields).map(SinkKind::Stats)),
        "log" => read(&grammar::LOG, &|fields| log(fields).map(SinkKind::Log)),
        other => unreachable!("the grammar has a sink `{other}` that nothing reads"),
    }?;
    let name = match (beside.as_ref().and_then(|item| item.given("name")), &inner_name) {
        (Some(_), Some(second)) => second.fail("this sink has two names", "keep one of the two"),
        (Some(field), None) | (None, Some(field)) => field.name(),
        (None, None) => Some(options.key.clone()),
    }?;
    if taken.contains(&name) {
        return item.fail(format!("duplicate sink name `{name}` in this route"), "give each sink a `name` of its own");
    }
    taken.push(name.clone());
    Some(Sink { id: name.clone(), name, kind: kind? })
}

fn rest(fields: &Fields) -> Option<Rest> {
    fields.exclusive("url", "target");
    let destination = match (fields.given("url"), fields.given("target")) {
        (Some(url), _) => request::url(url).and_then(|_| url.template()).map(Destination::Url),
        (None, Some(field)) => target(field),
        (None, None) => fields.lacks("url", "target"),
    };
    let method = fields.read("method", request::method);
    let format = fields.choice("format", &[Format::Plain, Format::Extended]);
    let batch = fields.optional("batch", |batch| match method.as_deref() {
        Some("GET" | "HEAD") => batch.fail("`batch` needs a body, and GET and HEAD have none", "use `method: POST`"),
        _ => batch.section(&grammar::BATCH)?.count("max_events"),
    });
    let (concurrency, timeout) = (fields.count("concurrency"), fields.read("timeout", Field::duration));
    let rate_limit = fields.optional("rate_limit", rate);
    let secrets = fields.optional("secret", secrets);
    let (headers, tls) = (request::headers(fields), request::tls(fields));
    Some(Rest {
        destination: destination?,
        method: method?,
        headers: headers?,
        format: format?,
        batch: batch?,
        concurrency: concurrency?,
        timeout: timeout?,
        rate_limit: rate_limit?.flatten(),
        secrets: secrets?.unwrap_or_default(),
        tls: tls?,
    })
}

fn target(field: &Field) -> Option<Destination> {
    let fields = field.section(&grammar::TARGET)?;
    let allow_hosts = fields.several("allow_hosts", |host| match host.outline()? {
        (text, outline) if outline.contains(UNKNOWN) || outline.parse::<AllowedHost>().is_ok() => Some(text),
        _ => host.fail("this is not a host", "write `host`, `host:port` or \"*.domain\", with no scheme or path"),
    });
    Some(Destination::Target { script: fields.script()?, allow_hosts: allow_hosts? })
}

fn rate(field: &Field) -> Option<Option<Rate>> {
    field.parsed("a valid rate", "write requests per period, such as `100/s`, `30/m` or `5/10s`", |text| {
        if text == "none" {
            return Some(None);
        }
        let (requests, period) = text.split_once('/')?;
        let per = scalar::duration(period.trim()).or_else(|| scalar::duration(&format!("1{}", period.trim())))?;
        Some(Some(Rate { requests: requests.trim().parse().ok()?, per }))
    })
}

fn secrets(field: &Field) -> Option<Vec<EnvString>> {
    let secrets = field.one_or_more(|secret| match secret.outline()? {
        (text, outline) if outline.contains(UNKNOWN) || signing_keys(&outline).is_some_and(|keys| !keys.is_empty()) => {
            Some(text)
        }
        _ => {
            secret.fail("`secret` is not `whsec_` and base64", "make one with `echo whsec_$(openssl rand -base64 32)`")
        }
    })?;
    if secrets.len() > 2 {
        field.fail("`secret` lists more than two", "keep the new and the old")
    } else {
        Some(secrets)
    }
}

fn stats(fields: &Fields) -> Option<Stats> {
    let count = fields.choice("count", &[Count::Events, Count::Documents]);
    let time = fields.optional("time", Field::path);
    let dimensions = fields.optional("dimensions", |field| {
        let dimensions = all(field.entries()?.iter().map(|(name, path)| name.name().zip(path.path())))?;
        if dimensions.len() > MAX_DIMENSIONS {
            return field.fail("a `stats` sink has at most six dimensions", "move some to a second sink");
        }
        Some(dimensions)
    });
    let sizes = fields.several("sizes", |size| match size.duration()? {
        whole if whole.subsec_nanos() == 0 => Some(whole),
        _ => size.invalid("a valid bucket size", "write whole seconds or more, such as `10s` or `5m`"),
    });
    let keep = fields.several("keep", Field::path);
    let mut sizes: Vec<Duration> = sizes?;
    sizes.sort();
    sizes.dedup();
    Some(Stats { count: count?, time: time?, dimensions: dimensions?.unwrap_or_default(), sizes, keep: keep? })
}

fn log(fields: &Fields) -> Option<Log> {
    Some(Log { note: fields.optional("note", |note| note.verbatim().map(str::to_owned))? })
}
