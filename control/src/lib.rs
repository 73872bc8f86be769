//! The control API and the console. Stateless: whatever it knows or changes is on the bus.

mod api;
mod apply;
mod arguments;
mod config_file;
mod console;
mod deliveries;
mod explain;
mod fill_rates;
mod guard;
mod history;
mod host;
mod json;
mod letters;
mod limits;
mod operate;
pub mod preview;
mod read_only;
mod repair;
mod replay;
mod statistics;
mod status;
mod storage;
pub mod tail;

use std::sync::Arc;

pub use config_file::read_config;
pub use host::{ControlFlags, Host};
use opgate_bus::{Bus, Deployed, Fault};
use opgate_config::Route;
use tonic::Status;

/// The state that every handler shares.
#[derive(Clone)]
struct Control {
    bus: Bus,
    /// Serialises config changes within this process. A lock on the bus does so between processes.
    turn: Arc<tokio::sync::Mutex<()>>,
    fill_rates: Arc<fill_rates::FillRates>,
}

impl Control {
    /// The config as it is stored now.
    async fn deployed(&self) -> Result<Arc<Deployed>, Status> {
        let missing = || Status::failed_precondition("no config is stored yet; run `opgate apply`");
        self.bus.load().await.map_err(unavailable)?.ok_or_else(missing)
    }
}

fn unavailable(fault: Fault) -> Status {
    Status::unavailable(fault.to_string())
}

fn find_route<'d>(deployed: &'d Deployed, name: &str) -> Result<&'d Route, Status> {
    let known = deployed.plan.routes.iter().map(|route| route.name.as_str());
    deployed.plan.route(name).ok_or_else(|| unknown("route", name, known))
}

fn unknown<'k>(kind: &str, name: &str, known: impl Iterator<Item = &'k str>) -> Status {
    let known: Vec<_> = known.take(20).collect();
    Status::not_found(format!("there is no {kind} `{name:.100}`; the config has `{}`", known.join("`, `")))
}

/// An id for a request to an owner.
fn request_id(kind: &str) -> String {
    format!("{kind}-{:012x}", fastrand::u64(..1 << 48))
}
