//! Warns of routes whose query can miss an update, because the document may change or be deleted before the look-up.

use opgate_config::{Documents, Matcher, Read, Route};

use crate::{CollectionKind, Deployment, Finding, Mongo, Result, Watch, is_internal, unless_refused};

/// A warning names no more collections than this.
const MOST_NAMED: usize = 10;

pub(super) async fn warning(
    mongo: &Mongo,
    deployment: &Deployment,
    watch: &Watch,
    route: &Route,
) -> Result<Option<Finding>> {
    if !route.needs_post_images() {
        return Ok(None);
    }
    let setting = match watch.documents {
        _ if watch.read == Read::Oplog => Some(("`read: oplog` has no post-images", "set `read: change_stream`")),
        _ if !deployment.has_images() => Some(("MongoDB keeps post-images only from 6.0", "upgrade MongoDB")),
        Documents::None if !watch.before => Some(("the source has `documents: none`", "set `documents: lookup`")),
        Documents::Lookup if !watch.stages.is_empty() => {
            Some(("under a `pipeline`, `documents: lookup` uses no post-images", "set `documents: exact`"))
        }
        _ => None,
    };
    let mut lacking = unless_refused(without_images(mongo, &route.matcher).await)?.unwrap_or_default();
    lacking.retain(|(db, name)| *db != watch.state_database && !is_internal(db, name));
    let named = &lacking[..lacking.len().min(MOST_NAMED)];
    let (mut causes, mut fixes) = (Vec::new(), Vec::new());
    if let Some((cause, fix)) = setting {
        causes.push(cause.to_owned());
        fixes.push(fix.to_owned());
    }
    if !named.is_empty() {
        let names: Vec<_> = named.iter().map(|(db, name)| format!("{db}.{name}")).collect();
        let more = if lacking.len() > MOST_NAMED {
            format!(" and {} more", lacking.len() - MOST_NAMED)
        } else {
            String::new()
        };
        causes.push(format!("no post-images are kept for {}{more}", names.join(", ")));
        fixes.extend(named.iter().map(|(db, name)| format!("run `{}`", coll_mod(db, name))));
    }
    let cause = format!(
        "route `{}` can miss an update whose document is deleted or changed again before it is read: {}",
        route.name,
        causes.join(", and ")
    );
    Ok((!causes.is_empty()).then(|| Finding { is_error: false, cause, fix: fixes.join("; ") }))
}

/// The route's collections that keep no images, with those that it names and that do not exist yet.
async fn without_images(mongo: &Mongo, matcher: &Matcher) -> Result<Vec<(String, String)>> {
    let found = mongo.collections_in(&matcher.bounds()).await?;
    let named = matcher.listed().filter_map(|pattern| pattern.db().zip(pattern.collection()));
    let missing = named.filter(|(db, name)| !found.iter().any(|(its_db, info)| its_db == db && info.name == *name));
    let off = found.iter().filter(|(_, info)| info.kind == CollectionKind::Collection && info.images == Some(false));
    let lacking = off.map(|(db, info)| (db.as_str(), info.name.as_str())).chain(missing);
    Ok(lacking.filter(|(db, name)| matcher.covers(db, name)).map(|(db, name)| (db.into(), name.into())).collect())
}

fn coll_mod(db: &str, collection: &str) -> String {
    format!(
        "db.getSiblingDB({db:?}).runCommand({{collMod: {collection:?}, changeStreamPreAndPostImages: {{enabled: true}}}})"
    )
}
