//! `plugin`: sends batches to the user's gRPC server.

mod json;
mod wire;

use std::{error::Error, sync::Arc, time::Duration};

use opgate_bus::{Failure, Fault};
use opgate_config::{EnvString, Route};
use opgate_event::{Event, Purpose};
use opgate_proto::v1::{PluginResult, ProcessRequest, plugin_client::PluginClient};
use opgate_script::Finder;
use opgate_tls::Trust;
use tonic::{
    Code, Status,
    transport::{Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::runtime::{Running, Runtime};
use crate::batch::{self, Slot};

const MAX_RESPONSE_BYTES: usize = 128 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Plugin {
    client: PluginClient<Channel>,
    route: String,
    url: EnvString,
    timeout: Duration,
}

impl Runtime for Plugin {
    fn applies_to(&self, _: &Route, _: &Event) -> bool {
        true
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(self.process(step, slots))
    }
}

impl Plugin {
    /// Connects on first use, and again whenever the connection is lost.
    pub fn new(route: &str, options: &opgate_config::Plugin) -> Result<Self, Fault> {
        let unusable = |cause: &dyn Error| {
            let cause =
                format!("the plugin at {} cannot be used: {}", options.url, options.url.conceal(&cause.to_string()));
            Fault::new(cause).fix("check the step's `url` and `tls`")
        };
        let url = options.url.resolve().map_err(|error| unusable(&error))?;
        let mut endpoint =
            Endpoint::from_shared(url).map_err(|error| unusable(&error))?.connect_timeout(CONNECT_TIMEOUT);
        if endpoint.uri().scheme_str() == Some("https") {
            let pem = options.tls.read().map_err(|error| unusable(&error))?;
            let trust = match &pem.ca {
                _ if options.tls.accepts_any_certificate => Trust::Anyone,
                Some(ca) => Trust::Only(ca),
                None => Trust::System,
            };
            let (verifier, mut tls) = (trust.verifier().map_err(|error| unusable(&error))?, ClientTlsConfig::new());
            if let Some((certificate, key)) = pem.identity {
                tls = tls.identity(Identity::from_pem(certificate, key));
            }
            endpoint = endpoint.tls_config_with_verifier(tls, verifier).map_err(|error| unusable(&error))?;
        }
        let client = PluginClient::new(endpoint.connect_lazy()).max_decoding_message_size(MAX_RESPONSE_BYTES);
        Ok(Self { client, route: route.to_owned(), url: options.url.clone(), timeout: options.timeout })
    }

    async fn process(&self, step: &str, slots: Vec<&mut Slot>) {
        let (dry, real) = slots.into_iter().partition(|slot| slot.event.purpose() == Purpose::Verify);
        for (mut slots, dry_run) in [(real, false), (dry, true)] as [(Vec<_>, _); 2] {
            if slots.is_empty() {
                continue;
            }
            let events = slots.iter().map(|slot| wire::event(&slot.event)).collect();
            match self.call(step, ProcessRequest { route: self.route.clone(), dry_run, events }).await {
                Ok(results) => slots.into_iter().zip(results).for_each(|(slot, result)| {
                    let misuse = wire::apply(&mut slot.event, result).err();
                    slot.failure = misuse.map(|(cause, fix)| Failure::DeadLetter(batch::step_fault(step, cause, fix)));
                }),
                Err(failure) => batch::fail(&mut slots, &failure),
            }
        }
    }

    async fn call(&self, step: &str, request: ProcessRequest) -> Result<Vec<PluginResult>, Failure> {
        let failure = |kind: fn(Fault) -> Failure, cause: String, fix| {
            kind(batch::step_fault(step, format!("the plugin at {} {}", self.url, self.url.conceal(&cause)), fix))
        };
        let sent = request.events.len();
        match tokio::time::timeout(self.timeout, self.client.clone().process(request)).await {
            Ok(Ok(response)) if response.get_ref().results.len() == sent => Ok(response.into_inner().results),
            Ok(Ok(response)) => {
                let cause = format!("answered {sent} events with {} results", response.get_ref().results.len());
                Err(failure(Failure::Retry, cause, "return one result for each event, in order"))
            }
            Ok(Err(status)) => {
                let (kind, fix) = classify(&status);
                Err(failure(kind, format!("failed with {:?}: {:.500}", status.code(), status.message()), fix))
            }
            Err(_) => {
                let cause = format!("did not answer within {:?}", self.timeout);
                Err(failure(Failure::Retry, cause, "make it faster, or raise the step's `timeout`"))
            }
        }
    }
}

fn classify(status: &Status) -> (fn(Fault) -> Failure, &'static str) {
    const RUNNING: &str = "check that it runs at that address and serves `opgate.v1.Plugin`";
    const ITS_LOG: &str = "see the plugin's log";
    let about_size =
        ["larger than", "too large", "exceeds maximum size"].iter().any(|text| status.message().contains(text));
    match status.code() {
        // A status with a `source` comes from the client, after a broken connection, and not from the plugin.
        _ if status.source().is_some() => (Failure::Outage, RUNNING),
        Code::ResourceExhausted | Code::OutOfRange if about_size => {
            (Failure::SplitBatch, "raise its largest message size")
        }
        Code::Unavailable | Code::Unimplemented => (Failure::Outage, RUNNING),
        Code::Unauthenticated | Code::PermissionDenied => (Failure::Outage, "check the step's `tls`"),
        Code::ResourceExhausted => (Failure::Outage, ITS_LOG),
        Code::InvalidArgument | Code::OutOfRange => (Failure::SplitBatch, ITS_LOG),
        _ => (Failure::Retry, ITS_LOG),
    }
}
