//! Splits an event into a copy for each host that its `target` script chose, so that each host can be down by itself.
//!
//! A copy carries its requests, so a retry calls the same URLs even if the script would now choose others.
//! Only when the script itself changes is a parked copy split again.

use std::sync::Arc;

use opgate_bus::{Failure, Fault, Outcome};
use opgate_event::{ChosenRequest, Doc, Event, Requests};
use xxhash_rust::xxh3::xxh3_64;

use crate::destination::{Addresses, Destination};

/// The events for one run of the script. Runs are concurrent, since the script may wait for MongoDB.
const CHUNK: usize = 16;

pub async fn split(destination: &Destination, events: &[Event]) -> Result<Vec<Event>, Fault> {
    let unsplit: Vec<_> = events.iter().map(|event| Event { requests: None, ..event.clone() }).collect();
    let chosen = futures::future::join_all(unsplit.chunks(CHUNK).map(|chunk| destination.addresses(chunk))).await;
    let mut copies = Vec::with_capacity(events.len());
    for (event, addresses) in events.iter().zip(chosen.into_iter().flatten()) {
        let copy = |requests: Requests| {
            // Its new host may have had later changes of the document already.
            let has_moved = event.requests.as_ref().is_some_and(|earlier| earlier.host != requests.host);
            Event { requests: Some(Arc::new(requests)), replayed: event.replayed || has_moved, ..event.clone() }
        };
        let hosts = by_host(addresses)?;
        let hosts = if let Some(earlier) = &event.requests { in_place_of(earlier, hosts) } else { hosts };
        copies.extend(hosts.into_iter().map(copy));
    }
    Ok(copies)
}

/// The hosts that get a copy which was parked under an earlier script: its own host if that is still chosen, or else
/// those that had no copy of their own.
fn in_place_of(earlier: &Requests, mut hosts: Vec<Requests>) -> Vec<Requests> {
    let stays = hosts.iter().any(|chosen| chosen.host == earlier.host);
    hosts.retain(|chosen| if stays { chosen.host == earlier.host } else { !earlier.all_hosts.contains(&key(chosen)) });
    hosts
}

fn key(requests: &Requests) -> u64 {
    xxh3_64(requests.host.as_bytes())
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
            extras: address.extras.clone().map(Doc::into_bytes).unwrap_or_default(),
        };
        match hosts.iter_mut().find(|known| known.host == host) {
            Some(known) => known.requests.push(request),
            None => hosts.push(Requests { host, requests: vec![request], ..Requests::default() }),
        }
    }
    let all_hosts: Vec<_> = hosts.iter().map(key).collect();
    hosts.iter_mut().for_each(|host| host.all_hosts.clone_from(&all_hosts));
    Ok(hosts)
}
