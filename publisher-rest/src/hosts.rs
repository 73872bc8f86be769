//! Splits an event into a copy for each host that its `target` script chose, so that each host can be down by itself.
//!
//! A copy carries its requests, so a retry calls the same URLs even if the script would now choose others.

use std::sync::Arc;

use opgate_bus::{Failure, Fault, Outcome};
use opgate_event::{ChosenRequest, Event, Requests};

use crate::destination::{Addresses, Destination};

/// The events for one run of the script. Runs are concurrent, since the script may wait for MongoDB.
const CHUNK: usize = 16;

pub async fn split(destination: &Destination, events: &[Event]) -> Result<Vec<Event>, Fault> {
    let chosen = futures::future::join_all(events.chunks(CHUNK).map(|chunk| destination.addresses(chunk))).await;
    let mut copies = Vec::with_capacity(events.len());
    for (event, addresses) in events.iter().zip(chosen.into_iter().flatten()) {
        let copy = |requests| Event { requests: Some(Arc::new(requests)), ..event.clone() };
        copies.extend(by_host(addresses)?.into_iter().map(copy));
    }
    Ok(copies)
}

/// An event that causes no request gets one copy with no host, which is then skipped or becomes a dead letter.
fn by_host(addresses: Addresses) -> Result<Vec<Requests>, Fault> {
    let addresses = match addresses {
        Ok(addresses) => addresses,
        Err(Outcome::Failed(Failure::DeadLetter(fault))) => {
            let (cause, fix) = (fault.cause().to_owned(), fault.remedy().to_owned());
            return Ok(vec![Requests { cause, fix, ..Requests::default() }]);
        }
        Err(Outcome::Failed(failure)) => return Err(failure.fault().clone()),
        Err(_) => return Ok(vec![Requests::default()]),
    };
    let mut hosts: Vec<Requests> = Vec::new();
    for (ordinal, address) in addresses.iter() {
        let host = address.url.origin().ascii_serialization();
        let request = ChosenRequest {
            ordinal: *ordinal as u32,
            method: address.method.to_string(),
            url: address.url.to_string(),
        };
        match hosts.iter_mut().find(|known| known.host == host) {
            Some(known) => known.requests.push(request),
            None => hosts.push(Requests { host, requests: vec![request], ..Requests::default() }),
        }
    }
    Ok(hosts)
}
