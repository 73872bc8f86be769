//! A process's connection to the bus.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Deployed, Fault, NatsFlags, Shortage, deliveries::DeliveryLogs, log::Links, nats::Nats, owner::Reporter};

const NOTIFY: &str = "nudge";

#[derive(Clone)]
pub struct Bus {
    pub(crate) nats: Nats,
    /// This process's name, unique among all processes that ever join.
    pub(crate) name: Arc<str>,
    pub(crate) deployed: watch::Sender<Result<Arc<Deployed>, Fault>>,
    pub(crate) reporters: Arc<Mutex<Vec<Reporter>>>,
    pub(crate) links: Links,
    pub(crate) delivery_logs: DeliveryLogs,
    shutdown: CancellationToken,
    notifications: watch::Sender<()>,
    _tasks: Arc<Vec<AbortOnDropHandle<()>>>,
}

impl Bus {
    /// Does not wait for a server that is down, so that services can start in any order.
    pub async fn connect(flags: &NatsFlags, shutdown: CancellationToken) -> Result<Self, Fault> {
        let name: Arc<str> = process_name().into();
        let nats = flags.connect(&name).await?;
        let mut heard = nats.client.subscribe(nats.prefix.subject(NOTIFY)).await.map_err(crate::nats::failed)?;
        let bus = Self {
            nats,
            name,
            deployed: watch::Sender::new(Err(Deployed::missing())),
            reporters: Arc::default(),
            links: Links::default(),
            delivery_logs: DeliveryLogs::default(),
            shutdown,
            notifications: watch::Sender::new(()),
            _tasks: Arc::default(),
        };
        let (notifications, mut connection) = (bus.notifications.clone(), bus.nats.connection.clone());
        let listen = async move {
            while tokio::select! { notify = heard.next() => notify.is_some(), Ok(()) = connection.changed() => true } {
                notifications.send_replace(());
            }
        };
        let tasks = [
            tokio::spawn(listen),
            tokio::spawn(bus.clone().follow_deployment()),
            tokio::spawn(bus.clone().answer_about_variables()),
            tokio::spawn(bus.clone().answer_about_attempts()),
        ];
        Ok(Self { _tasks: Arc::new(tasks.map(AbortOnDropHandle::new).into()), ..bus })
    }

    /// Cancelled when the process is to stop.
    pub fn shutdown(&self) -> &CancellationToken {
        &self.shutdown
    }

    pub fn connected(&self) -> Result<(), Fault> {
        self.nats.connected()
    }

    /// Whether this process is connected, has a config, and every source and queue that it owns is ready.
    pub fn ready(&self) -> Result<(), String> {
        self.connected().and_then(|()| self.deployed()).map_err(|fault| fault.cause().to_owned())?;
        self.reporters.lock().unwrap_or_else(PoisonError::into_inner).iter().try_for_each(Reporter::ready)
    }

    /// From now on, each request that the shortage holds fails with its fault.
    pub fn set_shortage(&self, shortage: Option<(Shortage, Fault)>) {
        self.nats.shortage.send_replace(shortage);
    }

    pub fn shortage(&self) -> Option<Fault> {
        self.nats.shortage.borrow().as_ref().map(|(_, fault)| fault.clone())
    }

    /// A warning if queues are replicated by a NATS whose copies can differ after a node is killed. On 2.9.10 they do,
    /// once a compare-and-set has failed. 2.10.27 is the oldest version on which they were seen to stay equal.
    pub fn replication_warning(&self) -> Option<Fault> {
        let client = &self.nats.client;
        (self.deployed().ok()?.plan.bus.replicas > 1 && !client.is_server_compatible(2, 10, 27)).then(|| {
            let version = client.server_info().version;
            Fault::new(format!("a cluster of NATS {version} can lose data when a node is killed"))
                .fix("upgrade every node to NATS 2.10.27 or later")
        })
    }

    /// Whether JetStream is on and answers. The call takes each stream's lock, so one stuck stream fails it too.
    pub async fn is_jetstream_alive(&self) -> bool {
        matches!(self.nats.ask("INFO".to_owned(), serde_json::Value::Null).await, Ok(Ok(_)))
    }

    /// Tells every process to poll now. This is only a shortcut: all shared state is also polled on a timer, because a
    /// KV watch misses expiries and can die silently with its server.
    pub(crate) async fn notify(&self) {
        drop(self.nats.client.publish(self.nats.prefix.subject(NOTIFY), Bytes::new()).await);
    }

    pub(crate) fn ticker(&self, period: Duration) -> Ticker {
        Ticker { notifications: self.notifications.subscribe(), period }
    }

    /// Sends what is still buffered, such as the last acks.
    pub(crate) async fn flush(&self) {
        drop(tokio::time::timeout(Duration::from_secs(1), self.nats.client.flush()).await);
    }
}

/// The timer of a polling loop. A notification makes it tick early.
pub(crate) struct Ticker {
    notifications: watch::Receiver<()>,
    period: Duration,
}

impl Ticker {
    pub async fn tick(&mut self) {
        self.wait(self.period).await;
    }

    /// See [`crate::aligned`].
    pub async fn tick_aligned(&mut self) {
        self.wait(crate::aligned(self.period)).await;
    }

    async fn wait(&mut self, most: Duration) {
        // A burst of notifications makes one poll.
        if tokio::time::timeout(most, self.notifications.changed()).await.is_ok() {
            tokio::time::sleep(Duration::from_millis(10)).await;
            self.notifications.mark_unchanged();
        }
    }
}

/// `host-pid-random`, usable as a token of a subject.
fn process_name() -> String {
    let host = gethostname::gethostname();
    let host: String = host.to_string_lossy().chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '-').collect();
    format!("{host}-{}-{:04x}", std::process::id(), fastrand::u16(..))
}
