//! Asks a change stream what the oplog holds. Unlike reading the oplog, this needs no further privilege, and it works
//! through mongos.

use std::time::Duration;

use bson::{RawBson, raw::cstr, rawdoc};
use opgate_config::Read;
use opgate_event::Value;
use tokio::time::timeout;

use super::{Position, Watch, refusal::explain, scope::Scope};
use crate::{
    Cursor, Deployment, Error, ErrorKind, Mongo, Result,
    cursor::Reply,
    deployment::{timestamp, unless_refused},
};

/// MongoDB refuses a lost position as soon as it has read one oplog entry. A stream that takes longer than this is
/// scanning for its first event.
const REFUSED_WITHIN: Duration = Duration::from_secs(5);
/// The same limit for each step of the search for the oldest time, which is used only in an error message.
const SEARCH_STEP: Duration = Duration::from_secs(1);

/// None if the oplog reaches back to `position`. Otherwise the earliest whole second that the watch can be read from.
///
/// A change stream accepts any time while the oplog has dropped nothing. So only a user who may read the oplog learns
/// that a position is older than the replica set.
pub async fn oldest_if_lost(mongo: &Mongo, watch: &Watch, position: &Position) -> Result<Option<Position>> {
    let at_second = |second: u64| Position::before(second << 32);
    let (deployment, scope) = (mongo.deployment().await?, Scope::of(watch));
    let oldest_entry = match watch.read {
        Read::Oplog => Some(mongo.oldest_entry(true).await?),
        Read::ChangeStream if deployment.sharded => None,
        Read::ChangeStream => unless_refused(mongo.oldest_entry(false).await)?,
    };
    if let Some((time, is_first)) = oldest_entry {
        // Once the oplog has dropped entries, its oldest second is no longer whole.
        let oldest = at_second(if is_first { time >> 32 } else { time.div_ceil(1 << 32) });
        return Ok((oldest.start() > position.start()).then_some(oldest));
    }
    if !is_lost(mongo, &deployment, &scope, position.start(), REFUSED_WITHIN).await? {
        return Ok(None);
    }
    let (mut lost, mut kept) = (position.time() >> 32, (deployment.time >> 32) + 1);
    while lost + 1 < kept {
        let middle = lost.midpoint(kept);
        if is_lost(mongo, &deployment, &scope, middle << 32, SEARCH_STEP).await? {
            lost = middle;
        } else {
            kept = middle;
        }
    }
    Ok(Some(at_second(kept)))
}

async fn is_lost(
    mongo: &Mongo,
    deployment: &Deployment,
    scope: &Scope<'_>,
    time: u64,
    limit: Duration,
) -> Result<bool> {
    if time > deployment.time {
        return Ok(false);
    }
    let Ok(found) = timeout(limit, first_time_from(mongo, deployment, scope, time)).await else {
        // A timeout may also mean that the server is down, so check that it answers.
        return mongo.deployment().await.map(|_| false);
    };
    match found {
        Err(error) if error.kind == ErrorKind::HistoryLost => Ok(true),
        found => found.map(|_| false),
    }
}

/// The cluster time of the scope's first event at or after `time`, or a later time if it has none so far.
pub(super) async fn first_time_from(
    mongo: &Mongo,
    deployment: &Deployment,
    scope: &Scope<'_>,
    time: u64,
) -> Result<u64> {
    let mut cursor = open(mongo, deployment, scope, time).await?;
    loop {
        let reply = cursor.next_reply().await?.ok_or_else(Error::ended)?;
        if let Some(event) = reply.documents()?.first() {
            return event.value().get("_id").and_then(|token| time_of(&reply, token)).ok_or_else(Error::ended);
        }
        if let Some(seen) = reply.progress().and_then(|token| time_of(&reply, token.into())).filter(|seen| *seen > time)
        {
            return Ok(seen);
        }
    }
}

async fn open(mongo: &Mongo, deployment: &Deployment, scope: &Scope<'_>, time: u64) -> Result<Cursor> {
    let mut options =
        rawdoc! {"startAtOperationTime": timestamp(time), "allChangesForCluster": *scope == Scope::Deployment};
    if deployment.has_images() {
        options.append(cstr!("showExpandedEvents"), true);
    }
    let target = match scope {
        Scope::Collection(_, collection) => RawBson::from(*collection),
        Scope::Database(_) | Scope::Deployment => RawBson::Int32(1),
    };
    let command = rawdoc! {
        "aggregate": target,
        "pipeline": [{"$changeStream": options}, {"$project": {"_id": 1}}],
        "cursor": {"batchSize": 1},
    };
    let mut options = mongo.options(Some(1), false);
    options.max_time = Some(Duration::from_millis(100));
    mongo.open(scope.db(), command, options).await.map_err(|error| explain(error, scope))
}

fn time_of(reply: &Reply, token: Value<'_>) -> Option<u64> {
    Position::of_token(&reply.0, token).map(|position| position.time())
}
