//! Seeded random operations of every kind that leaves its own shape in the oplog.

use bson::{Bson, Document, doc};
use fastrand::Rng;
use mongodb::{ClientSession, Database, error::ErrorKind};

const COLLECTIONS: [&str; 3] = ["a", "b", "b.c"];
const PATHS: [&str; 10] = ["n", "m", "box", "box.n", "box.0", "box.list.1", "list", "list.0", "list.2.n", "list.7"];

pub(super) struct Workload {
    db: Database,
    session: ClientSession,
    random: Rng,
    next_id: i32,
}

impl Workload {
    pub(super) async fn new(db: Database, seed: u64) -> Self {
        let session = db.client().start_session().await.unwrap();
        Self { db, session, random: Rng::with_seed(seed), next_id: 0 }
    }

    pub(super) async fn run(&mut self, steps: usize) {
        for step in 0..steps {
            match self.random.u8(..40) {
                _ if step == steps / 2 => self.long_transaction().await,
                0 => self.collection_command().await,
                1..=4 => self.transaction().await,
                _ => drop(self.write().await),
            }
        }
        self.every_collection_command().await;
    }

    /// False if MongoDB refused it, as it does a path through a value of the wrong type.
    async fn write(&mut self) -> bool {
        let collection = self.db.collection::<Document>(self.random.choice(COLLECTIONS).unwrap());
        let one = doc! {"_id": {"$gte": self.random.i32(..=self.next_id).rem_euclid(self.next_id + 1)}};
        let some = doc! {"_id": {"$mod": [self.random.i32(3..9), 0]}};
        let count = self.random.usize(1..25);
        let outcome = match self.random.u8(..16) {
            0 | 1 => collection.insert_one(self.document()).session(&mut self.session).await.map(drop),
            2 => {
                let documents: Vec<_> = (0..count).map(|_| self.document()).collect();
                collection.insert_many(documents).session(&mut self.session).await.map(drop)
            }
            3 => collection.replace_one(one, self.fields()).session(&mut self.session).await.map(drop),
            4 => collection.delete_one(one).session(&mut self.session).await.map(drop),
            5 => collection.delete_many(some).session(&mut self.session).await.map(drop),
            6 => collection.update_many(some, self.update()).session(&mut self.session).await.map(drop),
            7 => collection.find_one_and_update(one, self.update()).session(&mut self.session).await.map(drop),
            8 | 9 => collection.update_one(one, vec![self.stage()]).session(&mut self.session).await.map(drop),
            _ => collection.update_one(one, self.update()).session(&mut self.session).await.map(drop),
        };
        outcome
            .map_err(|error| assert!(matches!(*error.kind, ErrorKind::Write(_) | ErrorKind::Command(_)), "{error}"))
            .is_ok()
    }

    async fn transaction(&mut self) {
        self.session.start_transaction().await.unwrap();
        let mut commit = self.random.u8(..5) > 0;
        for _ in 0..self.random.usize(1..5) {
            commit &= self.write().await;
        }
        if commit { self.session.commit_transaction().await } else { self.session.abort_transaction().await }.unwrap();
    }

    /// Over 16 MB, so it takes several entries. The last of them holds nothing that is watched.
    async fn long_transaction(&mut self) {
        let elsewhere = self.db.client().database(&format!("{}_unwatched", self.db.name()));
        self.session.start_transaction().await.unwrap();
        for db in [self.db.clone(), self.db.clone(), elsewhere.clone()] {
            let large = doc! {"_id": self.document().get("_id"), "text": "a".repeat(9 << 20)};
            db.collection("large").insert_many([self.document(), large]).session(&mut self.session).await.unwrap();
        }
        self.session.commit_transaction().await.unwrap();
        elsewhere.drop().await.unwrap();
    }

    async fn collection_command(&mut self) {
        let [from, to] = [(); 2].map(|()| self.random.choice(COLLECTIONS).unwrap());
        // Some are refused, such as the rename of a collection that is not there.
        let _ = match self.random.u8(..3) {
            0 => self.db.run_command(doc! {"drop": from}).await,
            1 => self.db.run_command(doc! {"aggregate": from, "pipeline": [{"$out": to}], "cursor": {}}).await,
            _ => self.db.client().database("admin").run_command(self.rename(from, to)).await,
        };
    }

    async fn every_collection_command(&mut self) {
        let index = |field: &str| doc! {"key": {field: 1}, "name": field};
        for command in [
            doc! {"create": "d", "validator": {"n": {"$ne": 0}}},
            doc! {"createIndexes": "d", "indexes": [index("n")]},
            doc! {"insert": "d", "documents": [{"_id": 1}]},
            doc! {"createIndexes": "d", "indexes": [index("m"), index("o")]},
            doc! {"collMod": "d", "index": {"name": "m", "hidden": true}},
            doc! {"dropIndexes": "d", "index": "n"},
            doc! {"create": "view", "viewOn": "d", "pipeline": []},
            doc! {"collMod": "view", "viewOn": "a", "pipeline": [{"$limit": 1}]},
            doc! {"drop": "view"},
            doc! {"convertToCapped": "d", "size": 4096},
        ] {
            self.db.run_command(command).await.unwrap();
        }
        self.db.client().database("admin").run_command(self.rename("d", "e")).await.unwrap();
        self.db.drop().await.unwrap();
    }

    fn rename(&self, from: &str, to: &str) -> Document {
        let db = self.db.name();
        doc! {"renameCollection": format!("{db}.{from}"), "to": format!("{db}.{to}"), "dropTarget": true}
    }

    fn document(&mut self) -> Document {
        self.next_id += 1;
        let mut document = doc! {"_id": self.next_id};
        document.extend(self.fields());
        document
    }

    /// MongoDB logs a diff only where that is smaller than the document, hence the padding.
    fn fields(&mut self) -> Document {
        let (padding, n) = ("x".repeat(200), self.random.i32(..));
        let list = bson::bson!([1, &padding, {"n": n, "padding": &padding}, [1, 2], 5]);
        doc! {"n": n, "padding": &padding, "list": &list, "box": {"n": 1, "0": 1, "list": list, "x.y": 1}}
    }

    fn value(&mut self) -> Bson {
        let n = self.random.i32(0..100);
        let values = bson::bson!([n, 0.5, null, "text", [n], {"n": n}, {"0": [n]}]);
        self.random.choice(values.as_array().unwrap()).unwrap().clone()
    }

    fn update(&mut self) -> Document {
        let mut update = Document::new();
        for _ in 0..self.random.usize(1..3) {
            let path = self.random.choice(PATHS).unwrap();
            let (operator, operand) = match self.random.u8(..8) {
                0 => ("$unset", 1.into()),
                1 => ("$push", self.value()),
                2 => ("$pop", 1.into()),
                3 => ("$inc", 1.into()),
                4 => ("$rename", "renamed".into()),
                _ => ("$set", self.value()),
            };
            update.insert(operator, doc! {path: operand});
        }
        update
    }

    fn stage(&mut self) -> Document {
        let value = doc! {"$literal": self.value()};
        match self.random.u8(..4) {
            0 => doc! {"$set": {"list": {"$slice": ["$list", 3]}}},
            1 => doc! {"$set": {"box.list": {"$slice": ["$box.list", 2]}, "m": value}},
            2 => doc! {"$set": {"box": {"$setField": {"field": "x.y", "input": "$box", "value": value}}}},
            _ => doc! {"$unset": ["n", "box.0"]},
        }
    }
}
