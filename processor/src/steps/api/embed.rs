//! `embed`: gives each document the vector of its text, from the cache or else from the server.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use bson::{RawArrayBuf, RawBsonRef};
use futures::{StreamExt, stream};
use opgate_bus::{Failure, Fault};
use opgate_config::{Plan, Route};
use opgate_event::{Event, Payload};
use opgate_mongo::state::Key;
use opgate_script::Finder;
use tokio::sync::Semaphore;

use super::{embeddings::Embeddings, vectors::Vectors};
use crate::{
    batch::{self, Slot},
    steps::runtime::{Running, Runtime},
};

pub struct Embed {
    options: opgate_config::Embed,
    server: Embeddings,
    vectors: Vectors,
    in_flight: Semaphore,
}

type Results = HashMap<Key, Result<Vec<f64>, Failure>>;

impl Runtime for Embed {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        super::applies(&self.options.namespaces, event)
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(self.embed(step, slots))
    }
}

impl Embed {
    pub fn new(plan: &Plan, route: &Route, options: &opgate_config::Embed) -> Result<Self, Fault> {
        Ok(Self {
            server: Embeddings::open(options)?,
            vectors: Vectors::new(plan, route, options)?,
            in_flight: Semaphore::new(options.concurrency),
            options: options.clone(),
        })
    }

    async fn embed(&self, step: &str, slots: Vec<&mut Slot>) {
        let (mut wanting, mut texts) = (Vec::new(), Vec::new());
        for slot in slots {
            if let Some(text) = text_of(&self.options, &slot.event) {
                texts.push((self.vectors.key(&text), text));
                wanting.push(slot);
            }
        }
        let results = match self.results(&texts).await {
            Ok(results) => results,
            Err(failure) => return batch::fail(&mut wanting, &super::named(step, failure)),
        };
        let vanished =
            Err(Failure::Outage(Fault::new("a vector was removed from the state database as it was stored")));
        for (slot, (key, _)) in wanting.into_iter().zip(&texts) {
            match results.get(key).unwrap_or(&vanished) {
                Ok(vector) => attach(&mut slot.event, &self.options.into, vector),
                Err(failure) => slot.failure = Some(super::named(step, failure.clone())),
            }
        }
    }

    async fn results(&self, texts: &[(Key, String)]) -> Result<Results, Failure> {
        let keys: Vec<_> = texts.iter().map(|(key, _)| key.clone()).collect();
        let mut results: Results =
            self.vectors.get(&keys).await?.into_iter().map(|(key, vector)| (key, Ok(vector))).collect();
        let mut seen = HashSet::new();
        let missing: Vec<_> = texts.iter().filter(|(key, _)| !results.contains_key(key) && seen.insert(key)).collect();
        let outage = OnceLock::new();
        let batches: Vec<_> = missing.chunks(self.options.batch_size).map(|batch| self.batch(batch, &outage)).collect();
        let answers: Vec<Results> = stream::iter(batches).buffer_unordered(self.options.concurrency).collect().await;
        results.extend(answers.into_iter().flatten());
        Ok(results)
    }

    /// After an outage, the call's other batches are not sent.
    async fn batch(&self, texts: &[&(Key, String)], outage: &OnceLock<Failure>) -> Results {
        let fetched = match outage.get() {
            Some(failure) => Err(failure.clone()),
            None => self.fetch(texts).await,
        };
        fetched.unwrap_or_else(|failure| {
            if let Failure::Outage(_) = failure {
                outage.get_or_init(|| failure.clone());
            }
            texts.iter().map(|(key, _)| (key.clone(), Err(failure.clone()))).collect()
        })
    }

    async fn fetch(&self, texts: &[&(Key, String)]) -> Result<Results, Failure> {
        let input: Vec<_> = texts.iter().map(|(_, text)| text.as_str()).collect();
        let permit = self.in_flight.acquire().await.map_err(Fault::new)?;
        let answer = self.server.embed(&input).await?;
        drop(permit);
        let length = self.vectors.length(&answer).await?;
        let (mut results, mut valid) = (Results::new(), Vec::new());
        for ((key, _), vector) in texts.iter().zip(answer) {
            match check_length(&vector, length) {
                Ok(()) => valid.push((key.clone(), vector)),
                Err(fault) => drop(results.insert(key.clone(), Err(Failure::DeadLetter(fault)))),
            }
        }
        results.extend(self.vectors.add(valid).await?.into_iter().map(|(key, vector)| (key, Ok(vector))));
        Ok(results)
    }
}

/// None if the document has none of the template's values.
pub fn text_of(options: &opgate_config::Embed, event: &Event) -> Option<String> {
    let text = options.text.render_present(event)?;
    Some(text.trim().chars().take(options.max_chars.unwrap_or(usize::MAX)).collect())
}

pub fn check_length(vector: &[f64], length: usize) -> Result<(), Fault> {
    let cause = match vector.len() {
        0 => "the vector is empty".to_owned(),
        found if found != length => format!("the vector has {found} numbers, and not {length}"),
        _ => return Ok(()),
    };
    Err(Fault::new(cause).fix("check the server's model, or set `dimensions`, then replay the dead letter"))
}

pub fn attach(event: &mut Event, path: &str, vector: &[f64]) {
    let numbers = RawArrayBuf::from_iter(vector.iter().copied().map(RawBsonRef::Double));
    super::set_field(event, path, Payload::new(RawBsonRef::Array(&numbers)).get());
}
