//! The search cluster, through the part of the HTTP API that Elasticsearch 7 to 9 and OpenSearch share.

mod backing;
mod bulk;
mod documents;
mod indexes;
mod refusal;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

pub use bulk::{Bulk, Item, Version};
use bytes::Bytes;
pub use documents::Hit;
pub use indexes::Aliases;
use opgate_bus::{Failure, Fault};
use opgate_config::{Elastic, EnvString};
use opgate_http::{
    Authenticator, Connection, Error, ErrorKind, Method, Pool, Request, StatusCode, Url, basic_auth, header,
};
use refusal::Reply;
pub use refusal::data_stream_refusal;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub struct Cluster {
    pool: Pool,
    /// Each URL, resolved and as written.
    nodes: Vec<(Url, EnvString)>,
    secrets: Arc<[EnvString]>,
    next: AtomicUsize,
    credentials: Credentials,
    auth: Option<Authenticator>,
    single_indexes: backing::SingleIndexes,
}

enum Credentials {
    /// No credentials, except any in the URL.
    None,
    Header(header::HeaderValue),
}

impl Cluster {
    /// Does not connect.
    pub fn new(options: &Elastic) -> Result<Self, Fault> {
        let resolve = |text: &EnvString| text.resolve().map_err(|error| Fault::new(error.to_string()));
        let node = |text: &EnvString| {
            let url = Url::parse(&resolve(text)?).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let invalid = || Fault::new(format!("{text} is not an HTTP URL")).fix("write it as http://host:9200");
            Ok((url.ok_or_else(invalid)?, text.clone()))
        };
        // `${ES_USER:-}` is how a config says "only where it is set".
        let given = |text: &Option<EnvString>| {
            text.as_ref().map(resolve).transpose().map(|value| value.filter(|value| !value.is_empty()))
        };
        let credentials = match (given(&options.api_key)?, given(&options.user)?) {
            (Some(key), _) => {
                let invalid = |_| Fault::new("`api_key` cannot be sent in a header").fix("give its `encoded` form");
                let mut value = header::HeaderValue::try_from(format!("ApiKey {}", key.trim())).map_err(invalid)?;
                value.set_sensitive(true);
                Credentials::Header(value)
            }
            (None, Some(user)) => {
                Credentials::Header(basic_auth(&user, &given(&options.password)?.unwrap_or_default()))
            }
            (None, None) => Credentials::None,
        };
        let pool = Pool::open(&options.tls, options.timeout, options.timeout.min(Duration::from_secs(5)))?;
        let nodes = options.urls.iter().map(node).collect::<Result<_, Fault>>()?;
        let secrets = options.urls.iter().chain(&options.password).chain(&options.api_key).cloned().collect();
        let auth =
            options.auth.as_ref().map(|auth| Authenticator::open(auth, &options.tls, options.timeout)).transpose()?;
        Ok(Self {
            pool,
            nodes,
            secrets,
            next: AtomicUsize::new(0),
            credentials,
            auth,
            single_indexes: Default::default(),
        })
    }

    /// The cluster's own id, if it can be had.
    pub async fn identity(&self) -> Option<String> {
        let about: Value = self.json(Method::GET, &[], "", None).await.ok()??;
        about["cluster_uuid"].as_str().filter(|uuid| *uuid != "_na_").map(str::to_owned)
    }

    /// Sends a request and parses the JSON reply. None if the cluster itself answers 404.
    async fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: Option<&Value>,
    ) -> Result<Option<T>, Failure> {
        let body = body.map(|body| ("application/json", Bytes::from(body.to_string())));
        let reply = self.send(method, path, query, body).await?;
        match reply.status {
            200..300 => reply.parse().map(Some),
            404 if refusal::is_from_cluster(&reply) => Ok(None),
            _ => Err(refusal::of_request(&reply)),
        }
    }

    /// Stays with a node for as long as it answers, and tries each of the others once when it does not.
    async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &str,
        body: Option<(&'static str, Bytes)>,
    ) -> Result<Reply, Failure> {
        let first = self.next.load(Relaxed);
        let mut result = Err(Failure::Denied(Fault::new("the sink has no `url`")));
        for position in (first..first + self.nodes.len()).map(|position| position % self.nodes.len()) {
            let (base, written) = &self.nodes[position];
            let mut url = base.clone();
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.pop_if_empty().extend(path);
            }
            url.set_query(Some(query).filter(|query| !query.is_empty()));
            result = self.send_to(written, &url, &method, body.as_ref()).await?;
            if result.as_ref().is_ok_and(|reply| !matches!(reply.status, 502..=504)) {
                self.next.store(position, Relaxed);
                break;
            }
        }
        result
    }

    /// Sends once more if `auth` has a new credential after a refusal. The outer error says nothing about the node.
    async fn send_to(
        &self,
        node: &EnvString,
        url: &Url,
        method: &Method,
        body: Option<&(&'static str, Bytes)>,
    ) -> Result<Result<Reply, Failure>, Failure> {
        let mut may_repeat = true;
        loop {
            let credential = match &self.auth {
                Some(auth) => Some(auth.credential().await?),
                None => None,
            };
            let connection = self.pool.connection(url).await?;
            let mut request = Request::new(method.clone(), url);
            if let Credentials::Header(value) = &self.credentials {
                request.headers.insert(header::AUTHORIZATION, value.clone());
            }
            if let Some((content_type, body)) = body {
                request.headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
                request.body = body.clone();
            }
            credential.iter().try_for_each(|credential| credential.apply(&mut request))?;
            let mut reply = match exchange(connection, request, &self.secrets).await {
                Ok(reply) => reply,
                Err(error) => return Ok(Err(unreachable(node, &error))),
            };
            if let Some((auth, credential)) = self.auth.as_ref().zip(credential).filter(|_| reply.status >= 400) {
                let status = StatusCode::from_u16(reply.status).unwrap_or_default();
                if auth.note_answer(&credential, status).await && std::mem::take(&mut may_repeat) {
                    continue;
                }
                reply.body = credential.conceal(&String::from_utf8_lossy(&reply.body)).into();
            }
            return Ok(Ok(reply));
        }
    }
}

/// Checks that every URL answers and accepts the credentials. Writes nothing.
pub async fn probe(options: &Elastic) -> Result<(), Fault> {
    for url in &options.urls {
        let node = Cluster::new(&Elastic { urls: vec![url.clone()], ..options.clone() })?;
        let answered = node.send(Method::GET, &[], "", None).await.and_then(|reply| match reply.status {
            200 => reply.parse::<Value>()?.get("version").map(drop).ok_or_else(not_a_cluster),
            // The cluster knows the user, who only lacks the `monitor` privilege. Writing does not need it.
            403 if !refusal::error_in(&reply).kind.is_empty() => Ok(()),
            _ => Err(refusal::of_request(&reply)),
        });
        answered.map_err(|failure| failure.fault().clone())?;
    }
    Ok(())
}

impl Reply {
    fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body).map_err(|_| not_a_cluster())
    }
}

fn not_a_cluster() -> Failure {
    let fault = Fault::new("the answer is not one of Elasticsearch or OpenSearch");
    Failure::Denied(fault.fix("point `url` at the cluster's HTTP port, with no index in the path"))
}

async fn exchange(
    connection: Connection<'_>,
    request: Request<'_>,
    secrets: &Arc<[EnvString]>,
) -> Result<Reply, Error> {
    let response = connection.send(request).await?;
    let seconds = response.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let (status, retry_after) = (response.status.as_u16(), seconds.map(Duration::from_secs));
    Ok(Reply { status, retry_after, body: response.body(usize::MAX).await?, secrets: secrets.clone() })
}

fn unreachable(node: &EnvString, Error { kind, cause, is_from_proxy }: &Error) -> Failure {
    let fix = if *is_from_proxy {
        Error::PROXY_FIX
    } else if cause.contains("certificate") {
        "name the cluster's certificate authority in `tls.ca_file`"
    } else if *kind == ErrorKind::Timeout {
        "check the cluster's load, or raise `timeout`"
    } else {
        "check that the cluster is up, and whether it expects http or https"
    };
    Failure::Outage(Fault::new(format!("no answer from {node}: {}", node.conceal(cause))).fix(fix))
}
