//! `keep_for`. Queries leave out each expired bucket, and a page is deleted once all its buckets have expired.
//!
//! Late data, or a document that leaves, can write to a deleted page again. So the time up to which pages may have been
//! deleted is stored first, and those buckets stay hidden even if `keep_for` is raised.

use bson::{DateTime, rawdoc};
use opgate_event::Value;

use super::{FORMAT, Store, calendar::DAY, damaged, segment::SLOTS};
use crate::{Error, ErrorKind, Result};

impl Store {
    /// Buckets that end at or before this time have expired.
    pub(super) async fn expired_until(&self) -> Result<i64> {
        let find = rawdoc! {"find": self.collection("expiry"), "readConcern": {"level": "majority"}};
        let stored = self.mongo.cursor(&self.database, find, None).await?.next_batch().await?.unwrap_or_default();
        let stored = stored.first().and_then(|stored| stored.value().get("until")?.as_date());
        Ok(stored.max(self.cutoff()).unwrap_or(i64::MIN))
    }

    /// Deletes the pages that have expired. Safe beside transactions, which are at worst tried again.
    pub async fn expire(&self) -> Result<()> {
        let Some(cutoff) = self.cutoff() else { return Ok(()) };
        let raise = rawdoc! {"$max": {"until": DateTime::from_millis(cutoff)}, "$set": {"format": FORMAT}};
        let updates = rawdoc! {"q": {"_id": "expired"}, "u": raise, "upsert": true};
        self.write(rawdoc! {"update": self.collection("expiry"), "updates": [updates]}).await?;
        let sizes = self.mongo.command(&self.database, rawdoc! {"distinct": self.counts(), "key": "size"}).await?;
        let sizes: Option<Vec<_>> =
            Value::from(&*sizes).get("values").and_then(|all| all.items().map(Value::as_i64).collect());
        for size in sizes.ok_or_else(damaged)? {
            // A local day may end up to a day after the time under which it is stored.
            let last = cutoff - size.saturating_mul(SLOTS) - if size % DAY == 0 { DAY } else { 0 };
            let deletes = rawdoc! {"q": {"size": size, "start": {"$lte": last}}, "limit": 0};
            self.write(rawdoc! {"delete": self.counts(), "deletes": [deletes]}).await?;
        }
        Ok(())
    }

    fn cutoff(&self) -> Option<i64> {
        Some(DateTime::now().timestamp_millis() - i64::try_from(self.keep_for?.as_millis()).ok()?)
    }

    async fn write(&self, mut command: bson::RawDocumentBuf) -> Result<()> {
        command.append(bson::raw::cstr!("writeConcern"), rawdoc! {"w": "majority", "wtimeout": 30_000});
        let reply = self.mongo.command(&self.database, command).await?;
        if ["writeErrors", "writeConcernError"].iter().any(|name| Value::from(&*reply).get(name).is_some()) {
            return Err(Error::new(ErrorKind::Unavailable, "expired counts could not be deleted", "see MongoDB's log"));
        }
        Ok(())
    }
}
