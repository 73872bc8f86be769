//! One session on a sink's collections, and the transactions that it runs.

use bson::{Bson, Document, RawDocumentBuf, doc, raw::cstr};
use mongodb::{
    ClientSession, Collection, Database,
    error::{ErrorKind, Result, TRANSIENT_TRANSACTION_ERROR},
    options::{DatabaseOptions, ReadConcern, ReadPreference, ReturnDocument, WriteConcern},
};
use opgate_event::Value;

use super::SinkStore;
use crate::{deadline::Tag, statistics::FORMAT};

/// The collection that holds the sink's head, and the sessions of its latest writers.
pub const POSITION: &str = "position";
pub(super) const LEDGER: &str = "seen";
/// The sink's own records. MongoDB removes each at its `expires`, if it has one.
pub const RECORDS: &str = "records";
const REMEMBERED_WRITERS: i32 = 4;
/// As long as MongoDB lets the whole transaction last by default.
const LONGEST_QUERY: std::time::Duration = std::time::Duration::from_secs(60);
const ILLEGAL_OPERATION: i32 = 20;

pub struct Session<S> {
    pub store: S,
    database: Database,
    session: ClientSession,
    /// The generation of the client that the session belongs to.
    generation: u64,
}

/// The driver's error keeps the labels that say whether to try again.
pub enum TransactionError {
    Driver(mongodb::error::Error),
    Stored(crate::Error),
}

pub type Attempt<T> = std::result::Result<T, TransactionError>;

impl<S: SinkStore> Session<S> {
    pub async fn open(store: S) -> Attempt<Self> {
        let generation = store.mongo().generation();
        let (database, session) = connect(&store).await?;
        let session = Self { store, database, session, generation };
        session.register().await?;
        Ok(session)
    }

    /// Ends the sessions of other writers. One that was killed or frozen inside a transaction would otherwise hold the
    /// head until MongoDB gives up on it, a minute later. This only saves time: exactness does not depend on it.
    pub async fn displace_others(&self) -> Attempt<()> {
        let others = self.register().await?;
        // An empty list would mean every session of the user.
        if !others.is_empty() {
            let admin = self.store.mongo().client().database("admin");
            let killed = self.store.mongo().wait(admin.run_command(doc! {"killSessions": others})).await;
            crate::unless_refused(killed.map_err(crate::Error::from))?;
        }
        Ok(())
    }

    /// Registers this session, and returns the other registered sessions.
    async fn register(&self) -> Result<Vec<Bson>> {
        let own = Bson::from(self.session.id());
        let push =
            doc! {"$set": {"format": FORMAT}, "$push": {"sessions": {"$each": [&own], "$slice": -REMEMBERED_WRITERS}}};
        let position = self.database.collection::<Document>(&self.store.collection(POSITION));
        let writers = position.find_one_and_update(doc! {"_id": "writers"}, push).upsert(true);
        let writers =
            self.store.mongo().wait(writers.return_document(ReturnDocument::After)).await?.unwrap_or_default();
        Ok(writers.get_array("sessions").into_iter().flatten().filter(|id| **id != own).cloned().collect())
    }

    pub async fn begin(&mut self) -> Result<()> {
        // A transaction is left open by an error, or by a batch that was cancelled.
        self.abort().await;
        let generation = self.store.mongo().generation();
        if generation != self.generation {
            (self.database, self.session) = connect(&self.store).await?;
            self.register().await?;
            self.generation = generation;
        }
        let transaction = self.session.start_transaction().read_concern(ReadConcern::snapshot());
        let transaction = transaction.write_concern(WriteConcern::majority());
        self.store.mongo().wait(transaction.selection_criteria(ReadPreference::Primary.into())).await
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.store.mongo().wait(self.session.commit_transaction()).await
    }

    pub async fn abort(&mut self) {
        // A replaced client may not reach the server. Its transaction is ended like that of any other former writer.
        if self.store.mongo().generation() == self.generation {
            let _ = self.store.mongo().wait(self.session.abort_transaction()).await;
        }
    }

    /// What [`Change::session`](crate::Change::session) is for its writes. [`Self::begin`] may change it.
    pub fn id(&self) -> u64 {
        RawDocumentBuf::try_from(self.session.id()).map_or(0, |lsid| session_id(Value::from(&*lsid)))
    }

    /// Runs a command in the open transaction.
    pub async fn command(&mut self, db: &str, mut command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let (database, tag) = (self.database.client().database(db), Tag::new(false));
        command.append(cstr!("comment"), tag.comment.as_str());
        let reply = Box::pin(database.run_raw_command(command).session(&mut self.session).as_raw());
        self.store.mongo().wait_for(Some(&tag), reply).await
    }

    /// A collection, for use outside a transaction.
    pub fn collection(&self, name: &str) -> Collection<RawDocumentBuf> {
        self.database.collection(name)
    }

    /// Returns the document after the update.
    pub async fn upsert(&mut self, name: &str, id: &str, update: Document) -> Result<Option<RawDocumentBuf>> {
        let collection = self.collection(name);
        let upsert = collection.find_one_and_update(doc! {"_id": id}, update).upsert(true);
        self.store.mongo().wait(upsert.return_document(ReturnDocument::After).session(&mut self.session)).await
    }

    pub async fn each(
        &mut self,
        name: &str,
        filter: Document,
        projection: Document,
        mut visit: impl FnMut(Value) -> crate::Result<()>,
    ) -> Attempt<()> {
        let collection = self.collection(name);
        let find = collection.find(filter).projection(projection).batch_size(20_000).max_time(LONGEST_QUERY);
        let mut cursor = self.store.mongo().wait(find.session(&mut self.session)).await?;
        while self.store.mongo().wait(cursor.advance(&mut self.session)).await? {
            visit(cursor.current().into())?;
        }
        Ok(())
    }

    /// Deletes the documents with these ids, then inserts the new ones.
    pub async fn exchange(&mut self, name: &str, old: Vec<Bson>, new: Vec<RawDocumentBuf>) -> Result<()> {
        let collection = self.collection(name);
        if !old.is_empty() {
            self.store
                .mongo()
                .wait(collection.delete_many(doc! {"_id": {"$in": old}}).session(&mut self.session))
                .await?;
        }
        if !new.is_empty() {
            self.store.mongo().wait(collection.insert_many(new).session(&mut self.session)).await?;
        }
        Ok(())
    }
}

/// The UUID of an `lsid`, folded to 64 bits. 0 if there is none.
pub fn session_id(lsid: Value<'_>) -> u64 {
    let uuid = lsid.get("id").and_then(Value::as_binary).map_or(&[][..], |binary| binary.1);
    uuid.as_chunks().0.iter().fold(0, |id, half| id ^ u64::from_le_bytes(*half))
}

/// Whether a server ended the transaction, most likely for another writer's sake, so that it can be tried again at once.
pub fn is_contention(error: &mongodb::error::Error) -> bool {
    error.contains_label(TRANSIENT_TRANSACTION_ERROR) && matches!(*error.kind, ErrorKind::Command(_))
}

/// Creating the indexes creates the collections, which a transaction cannot always do.
async fn connect(store: &impl SinkStore) -> Result<(Database, ClientSession)> {
    let client = store.mongo().client();
    let options = DatabaseOptions::builder().selection_criteria(Some(ReadPreference::Primary.into())).build();
    let database = client.database_with_options(store.database(), options);
    let expiry = doc! {"key": {"expires": 1}, "name": "expires", "sparse": true, "expireAfterSeconds": 0};
    let shared = [
        (store.collection(LEDGER), vec![doc! {"key": {"high": 1, "low": 1}, "name": "versions"}, expiry.clone()]),
        (store.collection(RECORDS), vec![expiry]),
    ];
    for (collection, indexes) in store.indexes().into_iter().chain(shared) {
        store.mongo().wait(database.run_command(doc! {"createIndexes": collection, "indexes": indexes})).await?;
    }
    Ok((database, store.mongo().wait(client.start_session()).await?))
}

impl From<mongodb::error::Error> for TransactionError {
    fn from(error: mongodb::error::Error) -> Self {
        Self::Driver(error)
    }
}

impl From<crate::Error> for TransactionError {
    fn from(error: crate::Error) -> Self {
        Self::Stored(error)
    }
}

impl From<TransactionError> for crate::Error {
    fn from(failure: TransactionError) -> Self {
        let (mut error, no_transactions) = match failure {
            TransactionError::Stored(error) => return error,
            TransactionError::Driver(error) => {
                let refused = matches!(*error.kind, ErrorKind::Transaction { .. });
                (Self::from(error), refused)
            }
        };
        if no_transactions || error.code == Some(ILLEGAL_OPERATION) {
            error.cause = "it has no transactions, which exact counts need".to_owned();
            error.fix = "point `state.uri` at a replica set; one member is enough".to_owned();
        }
        error
    }
}
