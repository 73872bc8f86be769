//! The checks of a source's config that need a connection, as run by `opgate validate --connect`.

mod joins;
mod updates;

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use opgate_config::{Documents, Plan, Source, Start};

use crate::{
    Changes, CollectionInfo, CollectionKind, Error, ErrorKind, Finding, Mongo, Position, Result, Watch, connect,
    unless_refused,
};

/// The result of inspecting the collections that a source names.
#[derive(Debug, Default)]
pub struct Survey {
    pub findings: Vec<Finding>,
    /// `(db, name)` of the views among them.
    pub views: Vec<(String, String)>,
}

/// Connects, opens the source's stream and closes it again. No finding means that all is well.
pub async fn check_source(plan: &Plan, source: &Source) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = try_source(plan, source, &mut findings).await {
        findings.insert(0, Finding { is_error: true, cause: error.cause, fix: error.fix });
    }
    findings
}

async fn try_source(plan: &Plan, source: &Source, findings: &mut Vec<Finding>) -> Result<()> {
    let mongo = connect_source(source).await?;
    let start = first_position(&mongo, source).await?;
    let survey = survey(&mongo, plan, source).await?;
    findings.extend_from_slice(&survey.findings);
    let mut watch = Watch::of_source(plan, source);
    if watch.namespaces.is_empty() || findings.iter().any(|finding| finding.is_error) {
        return Ok(());
    }
    watch.prepare(source, !survey.views.is_empty()).await?;
    let deployment = mongo.deployment().await?;
    // Ignore a `start` in the past: once the source has a checkpoint, it no longer applies.
    let now = Position::after(deployment.time.max(start.time()));
    Changes::open(&mongo, watch.clone(), Some(now)).await?;
    for route in plan.routes_of(&source.name) {
        findings.extend(updates::warning(&mongo, &deployment, &watch, route).await?);
    }
    Ok(())
}

pub async fn connect_source(source: &Source) -> Result<Mongo> {
    let unresolved =
        |error| Error::new(ErrorKind::Unsupported, format!("{error}"), "it is needed for the source's `uri`");
    connect(&source.uri.resolve().map_err(unresolved)?).await
}

/// Where a source that has no checkpoint begins.
pub async fn first_position(mongo: &Mongo, source: &Source) -> Result<Position> {
    let deployment = mongo.deployment().await?;
    match source.start {
        Start::Now => Ok(Position::after(deployment.time)),
        Start::At(time) => Ok(Position::at_millis(time.as_millisecond()).no_later_than(&deployment)),
        Start::Earliest if deployment.sharded => Err(Error::new(
            ErrorKind::Unsupported,
            "`start: earliest` needs the oplog, which cannot be read through mongos",
            "give `start` a time",
        )),
        Start::Earliest => Ok(Position::before(mongo.oplog_start().await?)),
    }
}

/// Looks at every collection that the source's routes, look-ups and relations name without a wildcard.
pub async fn survey(mongo: &Mongo, plan: &Plan, source: &Source) -> Result<Survey> {
    let mut survey = Survey::default();
    let mut catalog = Catalog { mongo, databases: HashMap::new(), is_needed: !source.relate.is_empty() };
    for route in plan.routes_of(&source.name) {
        for (db, name) in route.matcher.listed().filter_map(|pattern| pattern.db().zip(pattern.collection())) {
            let Some(found) = catalog.find(db, name).await? else { continue };
            if found.kind == CollectionKind::View && route.matcher.has_transitions() {
                let cause = format!("{db}.{name} is a view, and `when` needs the changes of its documents");
                survey.add(true, cause, "watch the collection behind it".to_owned());
                continue;
            }
            let is_read = route.backfill
                || route.schedule.is_some()
                || source.relate.iter().any(|relation| relation.to.is(db, name));
            survey.inspect(source, db, &found, is_read);
        }
        joins::inspect(&mut survey, &mut catalog, plan, source, route).await?;
        for (step, (db, collection, field)) in route.steps.iter().filter_map(|it| Some((it.name(), it.searches()?))) {
            let listed: BTreeSet<_> = route.matcher.listed().filter_map(|pattern| pattern.db()).collect();
            for db in db.map_or(listed, |named| [named].into()) {
                if mongo.is_indexed(db, collection, field).await? == Some(false) {
                    let cause =
                        format!("{db}.{collection} has no index on `{field}`, so each `{step}` reads all of it");
                    survey.add(false, cause, format!("create an index on {{{field:?}: 1}}"));
                }
            }
        }
    }
    for relation in &source.relate {
        let (from, to, field) = (&relation.from, &relation.to, &relation.to_field);
        if let Some(found) = catalog.find(&from.db, &from.collection).await? {
            survey.inspect(source, &from.db, &found, source.relate.iter().any(|earlier| earlier.to == *from));
        }
        if mongo.is_indexed(&to.db, &to.collection, field).await? == Some(false) {
            let cause = format!("{to} has no index on `{field}`, so each change to {from} reads all of it");
            survey.add(false, cause, format!("create an index on {{{field:?}: 1}}"));
        }
        if relation.from_field != "_id" && !source.before {
            let field = &relation.from_field;
            let cause =
                format!("when a document of {from} is deleted or its `{field}` changes, the old value is unknown");
            survey.add(false, cause, format!("set `before: true`, so that {to} is read again for that value too"));
        }
    }
    for (db, _) in catalog.databases.iter().filter(|(_, listed)| listed.is_none()) {
        let cause = format!("the server does not list the collections of `{db}`, so they are not checked");
        survey.add(false, cause, "a backfill needs that list, so allow `listCollections` on the database".to_owned());
    }
    Ok(survey)
}

impl Survey {
    /// Checks one collection. `is_read` is true if a backfill or a relation reads it, the only valid uses of a view.
    fn inspect(&mut self, source: &Source, db: &str, found: &CollectionInfo, is_read: bool) {
        let name = format!("{db}.{}", found.name);
        match found.kind {
            CollectionKind::View if is_read => self.views.push((db.to_owned(), found.name.clone())),
            CollectionKind::View => self.add(
                true,
                format!("{name} is a view, and MongoDB reports no changes for a view"),
                "watch the collection behind it; or read the view with `backfill: true`, and `relate` that collection \
                 to it"
                    .to_owned(),
            ),
            CollectionKind::TimeSeries => self.add(
                true,
                format!("{name} is a time-series collection, and MongoDB reports no changes for those"),
                "watch an ordinary collection".to_owned(),
            ),
            CollectionKind::Collection => {
                if found.images == Some(false) && (source.before || source.documents == Documents::Exact) {
                    let cause = format!("{name} keeps no images, which `before: true` and `documents: exact` need");
                    let images = "changeStreamPreAndPostImages: {enabled: true}";
                    self.add(false, cause, format!("run `db.runCommand({{collMod: {:?}, {images}}})`", found.name));
                }
            }
        }
    }

    fn add(&mut self, is_error: bool, cause: String, fix: String) {
        let finding = Finding { is_error, cause, fix };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }
}

struct Catalog<'m> {
    mongo: &'m Mongo,
    /// None for a database whose list the server refused.
    databases: HashMap<String, Option<Vec<CollectionInfo>>>,
    /// A stream needs no list, but a relation must know whether it reads a view.
    is_needed: bool,
}

impl Catalog<'_> {
    async fn find(&mut self, db: &str, name: &str) -> Result<Option<CollectionInfo>> {
        let collections = match self.databases.entry(db.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let listed = self.mongo.collections(db).await;
                unknown.insert(if self.is_needed { Some(listed?) } else { unless_refused(listed)? })
            }
        };
        Ok(collections.iter().flatten().find(|collection| collection.name == name).cloned())
    }
}
