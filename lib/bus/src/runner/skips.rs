//! The requests of `opgate skip`, each of which makes a dead letter of an event that is being retried.

use opgate_event::EventId;
use opgate_proto::bus::request::Action;
use tokio::time::Instant;

use super::{parking::Parking, window::Window};
use crate::{Fault, Request, owner::Handled, store::ParkedStore};

#[derive(Default)]
pub(super) struct Skips(Vec<Skip>);

pub(super) struct Skip {
    pub request: String,
    event: EventId,
    pub was_found: bool,
}

impl Skips {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// False if it is another kind of request.
    pub fn take(&mut self, request: &Request) -> bool {
        let Some(Action::Skip(skip)) = &request.action else { return false };
        if self.0.iter().all(|known| known.request != request.id) {
            let event = EventId(u128::from_str_radix(&skip.event, 16).unwrap_or_default());
            self.0.push(Skip { request: request.id.clone(), event, was_found: false });
        }
        true
    }

    /// Gives up on the events, and returns the requests that are over. A request whose event is in flight stays until
    /// that try has ended, so call this before each round of sending.
    pub async fn run<M, S: ParkedStore>(
        &mut self,
        window: &mut Window<M>,
        parking: &mut Parking<S>,
    ) -> Result<(Handled, Vec<Skip>), Fault> {
        let mut handled = Handled::default();
        for skip in self.0.iter().filter(|skip| !window.is_in_flight(skip.event)).collect::<Vec<_>>() {
            parking.load_event(window, skip.event, Instant::now()).await?;
        }
        for skip in &mut self.0 {
            skip.was_found |= window.skip(skip.event, &mut handled, Instant::now());
        }
        Ok((handled, self.0.extract_if(.., |skip| !window.is_in_flight(skip.event)).collect()))
    }
}
