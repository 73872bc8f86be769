//! Reads the sources, their pipelines and their relations.

use bson::Document;

use super::{Field, Fields, Names, field::all, literal::Variables, scalar::UNKNOWN};
use crate::{
    Collection, Documents, EnvString, FieldType, OnHistoryLost, Pipeline, Read, Relation, Source, Start, grammar::root,
    problem::suggest,
};

/// The stages that MongoDB allows after `$changeStream`.
const STREAM_STAGES: [&str; 8] =
    ["$match", "$project", "$addFields", "$set", "$unset", "$redact", "$replaceRoot", "$replaceWith"];

pub fn sources(field: &Field, names: &mut Names) -> Option<Vec<Source>> {
    let entries = field.entries()?;
    if entries.is_empty() {
        return field.fail("`sources` is empty", "add one, such as `main: {uri: \"${MONGO_URI}\"}`");
    }
    names.sources = entries.iter().map(|(key, _)| key.key.clone()).collect();
    all(entries.iter().map(|(key, value)| {
        let source = source(key.name(), &value.section(&root::SOURCE)?)?;
        names.without_documents.extend((source.documents == Documents::None).then(|| source.name.clone()));
        names.with_before.extend(source.before.then(|| source.name.clone()));
        Some(source)
    }))
}

/// The source that a route or a test names, or else the only one.
pub fn chosen(fields: &Fields, names: &Names) -> Option<String> {
    let known = || names.sources.iter().map(String::as_str);
    match (fields.given("source"), &names.sources[..]) {
        (_, []) => None,
        (None, [only]) => Some(only.clone()),
        (None, _) => fields.whole.fail("`source` is required when there are several", suggest("", known())),
        (Some(field), _) => match field.verbatim()? {
            name if known().any(|source| source == name) => Some(name.to_owned()),
            name => field.fail(format!("unknown source `{name}`"), suggest(name, known())),
        },
    }
}

fn source(name: Option<String>, fields: &Fields) -> Option<Source> {
    let uri = fields.read("uri", uri);
    let read = fields.choice("read", &[Read::ChangeStream, Read::Oplog]);
    let documents = fields.choice("documents", &[Documents::Lookup, Documents::Exact, Documents::None]);
    let before = fields.read("before", Field::flag);
    let start = fields.read("start", start);
    let on_history_lost = fields.choice("on_history_lost", &[OnHistoryLost::Stop, OnHistoryLost::Backfill]);
    let pipeline = fields.optional("pipeline", pipeline);
    let mut earlier = Vec::new();
    let relate = fields.list("relate", |item| relation(item, &earlier).inspect(|new| earlier.push(new.clone())));
    if read == Some(Read::Oplog) {
        let on_stream = |pipeline: &Pipeline| !matches!(pipeline, Pipeline::Stages { stream, .. } if stream.is_empty());
        for (key, what, asked) in [
            ("before", "pre-images", before == Some(true)),
            ("documents", "`documents: exact`", documents == Some(Documents::Exact)),
            ("pipeline", "a pipeline on the stream", pipeline.iter().flatten().any(on_stream)),
        ] {
            if let Some(field) = fields.given(key).filter(|_| asked) {
                field.report(
                    format!("`read: oplog` cannot serve {what}"),
                    format!("use `read: change_stream`, or remove `{key}`"),
                );
            }
        }
    }
    Some(Source {
        id: name.clone()?,
        name: name?,
        uri: uri?,
        read: read?,
        documents: documents?,
        before: before?,
        start: start?,
        on_history_lost: on_history_lost?,
        pipeline: pipeline?.filter(|given| *given != Pipeline::Stages { stream: Vec::new(), read: Vec::new() }),
        relate: relate?,
    })
}

pub fn uri(field: &Field) -> Option<EnvString> {
    let (text, outline) = field.outline()?;
    let has_host = |scheme| outline.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty());
    if outline.starts_with(UNKNOWN) || has_host("mongodb://") || has_host("mongodb+srv://") {
        return Some(text);
    }
    let help = "write `mongodb://host:27017`, `mongodb+srv://host`, or a variable such as `${MONGO_URI}`";
    field.fail("`uri` is not a MongoDB connection string", help)
}

fn start(field: &Field) -> Option<Start> {
    let help = "write `now`, `earliest`, or an RFC 3339 time such as `2026-03-01T10:15:00Z`";
    match field.resolved()?.as_str() {
        "now" => Some(Start::Now),
        "earliest" => Some(Start::Earliest),
        _ => match field.time(help)? {
            time if u32::try_from(time.as_second()).is_ok() => Some(Start::At(time)),
            _ => field.invalid("a time that MongoDB's clock can hold", "write a time between 1970 and 2106"),
        },
    }
}

fn pipeline(field: &Field) -> Option<Pipeline> {
    let fields = field.section(&root::PIPELINE)?;
    for (script, stages) in [("script", "stream"), ("script", "read"), ("file", "stream"), ("file", "read")] {
        fields.exclusive(script, stages);
    }
    let [stream, read] = [("stream", true), ("read", false)].map(|(key, on_stream)| {
        let stages = fields.list(key, |item| stage(item, on_stream))?;
        fields.given(key).inspect(|list| list.lint_stages(&stages, on_stream));
        Some(stages)
    });
    Some(fields.optional_script()?.map_or(Pipeline::Stages { stream: stream?, read: read? }, Pipeline::Script))
}

fn stage(field: &Field, on_stream: bool) -> Option<Document> {
    let stage = field.document(Variables::Resolved)?;
    match stage.keys().map(String::as_str).collect::<Vec<_>>()[..] {
        [name @ ("$out" | "$merge")] => field.fail(format!("`{name}` writes, and a source is only read"), "remove it"),
        [name] if on_stream && !STREAM_STAGES.contains(&name) => {
            field.fail(format!("MongoDB does not run `{name}` on a change stream"), suggest(name, STREAM_STAGES))
        }
        [name] if name.starts_with('$') => Some(stage),
        _ => field.fail("a stage has one key, which begins with `$`", "write `{$match: {…}}`, one stage an item"),
    }
}

fn relation(item: &Field, earlier: &[Relation]) -> Option<Relation> {
    let fields = item.section(&root::RELATION)?;
    let (from, to) = (fields.read("from", Field::collection), fields.read("to", Field::collection));
    let (from_field, to_field) = (fields.read("from_field", Field::path), fields.read("to_field", Field::path));
    let to_type = fields.optional("to_type", |_| fields.choice("to_type", &[FieldType::String, FieldType::Number]));
    let relation = Relation { from: from?, from_field: from_field?, to: to?, to_field: to_field?, to_type: to_type? };
    if leads(earlier, &relation.to, &relation.from) {
        let (from, to) = (fields.get("from")?, fields.get("to")?);
        let message = format!("relating `{}` to `{}` closes a cycle", from.verbatim()?, to.verbatim()?);
        return item.fail(message, "remove one relation of the cycle; each would set off the next for ever");
    }
    Some(relation)
}

fn leads(relations: &[Relation], from: &Collection, to: &Collection) -> bool {
    let (mut pending, mut seen) = (vec![from], std::collections::HashSet::from([from]));
    while let Some(at) = pending.pop() {
        let next = relations.iter().filter(|relation| relation.from == *at).map(|relation| &relation.to);
        pending.extend(next.filter(|next| seen.insert(next)));
    }
    seen.contains(to)
}
