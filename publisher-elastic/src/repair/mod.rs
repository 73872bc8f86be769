//! The jobs that work on a whole index. Each acts on an event that is handled alone, so no write is in flight.

mod comparison;
mod drop;
mod extras;
pub mod placement;
pub mod rebuild;
pub mod recount;
mod remake;
pub mod removal;
pub mod reshape;
mod stale;
pub mod sweep;
mod switch;
mod verify;

pub use drop::collection_gone;
pub use verify::Verifier;

use opgate_bus::{Failure, Fault, set_diff};
use opgate_event::Event;

/// The end of a scan lists the collections that were read, unless the sink's full queue skipped events meanwhile.
fn incomplete_scan(end: &Event) -> Option<Failure> {
    let fault = Fault::new("the sink's queue was full, and skipped events during the scan");
    end.details.is_none().then(|| Failure::Denied(fault.fix("run it again when the sink has caught up")))
}

fn file_failure(error: std::io::Error) -> Failure {
    let fault = Fault::new(format!("cannot use a temporary file: {error}"));
    Failure::Denied(fault.fix("point the publisher's TMPDIR at a writable folder with room"))
}
