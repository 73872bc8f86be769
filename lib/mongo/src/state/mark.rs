//! A rising number in the state database. Its writer keeps a copy elsewhere, and so can tell that the database was dropped
//! or restored.

use bson::rawdoc;
use opgate_event::Value;

use super::StateError;
use crate::Mongo;

const COLLECTION: &str = "marks";

/// Raises the mark `id` to `next`. Returns false, and leaves the mark as it is, if it is below `known`. A missing mark is 0.
///
/// The first statement always writes, and a majority must confirm that. So the answer never comes from a former primary,
/// and no rollback undoes a mark that was reported as raised.
pub async fn raise_mark(mongo: &Mongo, database: &str, id: &str, known: i64, next: i64) -> Result<bool, StateError> {
    let count = rawdoc! {"$inc": {"checks": 1_i64}, "$setOnInsert": {"format": 1, "number": 0_i64}};
    let count = rawdoc! {"q": {"_id": id}, "u": count, "upsert": true};
    let raise = rawdoc! {"q": {"_id": id, "number": {"$gte": known}}, "u": {"$max": {"number": next}}};
    let update = rawdoc! {
        "update": COLLECTION, "updates": [count, raise], "writeConcern": {"w": "majority", "wtimeout": 3000},
    };
    let reply = mongo.command(database, update).await.map_err(|error| StateError::Unavailable(error.cause))?;
    let reply = Value::from(&*reply);
    let has_failed = reply.at("writeErrors.0").or(reply.get("writeConcernError")).is_some();
    match reply.get("n").and_then(Value::as_i64) {
        Some(matched @ (1 | 2)) if !has_failed => Ok(matched == 2),
        _ => Err(StateError::Unavailable("a write was not confirmed".to_owned())),
    }
}
