//! The stored config, which every process follows.

use std::{sync::Arc, time::Duration};

use opgate_config::{Bundle, Plan};
use opgate_proto::bus::Deployment;
use prost::Message;

use super::Put;
use crate::{Bus, Fault, Queue, nats::Expect};

const KEY: &str = "config";
const POLL: Duration = Duration::from_millis(500);
/// It must fit in one NATS message.
const MAX_BYTES: usize = 1000 << 10;

/// A stored config and the plan that it makes.
#[derive(Debug)]
pub struct Deployed {
    pub record: Deployment,
    pub plan: Arc<Plan>,
    /// Of the key, which a pause also changes.
    stored_at: u64,
}

impl Deployed {
    /// Checks a record that may not be stored yet.
    pub fn new(record: Deployment) -> Result<Self, Fault> {
        if record.encoded_len() > MAX_BYTES {
            return Err(Fault::new("the config and its scripts are over 1000 KiB").fix("shorten the scripts"));
        }
        let bundle: Bundle = serde_json::from_slice(&record.bundle)
            .map_err(|error| Fault::damaged("the stored config", format!("{:?}", error.classify())))?;
        let unusable = |_| {
            Fault::new("this build cannot use the stored config")
                .fix("run the same release of every service, and check the config with `opgate validate`")
        };
        let mut plan = Plan::check(&bundle).map_err(unusable)?;
        for watched in &record.watched {
            plan.watch(&watched.route, &watched.namespace).map_err(Fault::new)?;
        }
        Ok(Self { record, plan: Arc::new(plan), stored_at: 0 })
    }

    pub fn revision(&self) -> u64 {
        self.record.revision
    }

    pub fn is_paused(&self, route: &str) -> bool {
        self.record.paused.iter().any(|paused| paused == route)
    }

    /// Every queue that it needs, each before those that it feeds.
    pub fn queues(&self) -> Vec<Queue> {
        let routes = || self.plan.routes.iter();
        let changes = self.plan.sources.iter().map(|source| Queue::Changes(source.name.clone()));
        let stepped = routes().filter(|route| !route.steps.is_empty() || self.record.draining.contains(&route.name));
        let sinks = routes()
            .flat_map(|route| route.sinks.iter().map(|sink| Queue::Sink(route.name.clone(), sink.name.clone())));
        changes.chain(stepped.map(|route| Queue::Steps(route.name.clone()))).chain(sinks).collect()
    }

    pub(crate) fn missing() -> Fault {
        Fault::new("no config is stored yet").fix("start control with `-c FILE`, or run `opgate apply`")
    }
}

impl Bus {
    /// The config that this process last saw. Does no I/O.
    pub fn deployed(&self) -> Result<Arc<Deployed>, Fault> {
        self.deployed.borrow().clone()
    }

    /// The config as it is stored now.
    pub async fn load(&self) -> Result<Option<Arc<Deployed>>, Fault> {
        let Some(entry) = self.state().get::<Deployment>(KEY).await? else { return Ok(None) };
        if let Some(known) = self.deployed().ok().filter(|known| known.stored_at == entry.revision) {
            return Ok(Some(known));
        }
        let deployed = Arc::new(Deployed { stored_at: entry.revision, ..Deployed::new(entry.value)? });
        self.deployed.send_if_modified(|known| {
            let newer = !known.as_ref().is_ok_and(|known| known.stored_at >= deployed.stored_at);
            if newer {
                *known = Ok(deployed.clone());
            }
            newer
        });
        Ok(Some(deployed))
    }

    /// Stores the record unless the config has changed since `previous` was loaded.
    pub async fn store(&self, record: &Deployment, previous: Option<&Deployed>) -> Result<bool, Fault> {
        let expect = Expect::Subject(previous.map_or(0, |previous| previous.stored_at));
        let stored = matches!(self.state().put(KEY, record, expect).await?, Put::At(_));
        self.nudge().await;
        Ok(stored)
    }

    /// Changes the stored record, trying again if someone else does meanwhile. Gives the result's revision.
    pub async fn amend(&self, change: impl Fn(&Deployed, &mut Deployment) -> Result<(), Fault>) -> Result<u64, Fault> {
        loop {
            let current = self.load().await?.ok_or_else(Deployed::missing)?;
            let mut record = current.record.clone();
            change(&current, &mut record)?;
            if record == current.record || self.store(&Deployed::new(record.clone())?.record, Some(&current)).await? {
                return Ok(record.revision);
            }
        }
    }

    pub(crate) async fn follow_deployment(self) {
        let (mut ticker, mut said) = (self.ticker(POLL), None);
        loop {
            let fault = self.load().await.err();
            if let Some(new) = fault.as_ref().filter(|_| fault != said && !self.shutdown().is_cancelled()) {
                tracing::warn!("cannot read the config: {new}");
            }
            said = fault;
            ticker.tick().await;
        }
    }
}
