//! Checks that an endpoint can be reached, for `opgate validate --connect`.

use std::time::Duration;

use opgate_bus::Fault;
use opgate_config::{EnvString, Rest, Tls, check_url};
use opgate_http::{Label, Method, Pool, Request, Url, unreachable};

use crate::webhook::Webhook;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Sends `HEAD /` with no credentials, which triggers no webhook. Any answer shows that the host and its TLS work.
pub async fn probe(written: &EnvString, tls: &Tls) -> Result<(), Fault> {
    let resolved = written.resolve().map_err(Fault::new)?;
    let url = check_url(&resolved).map_err(|error| {
        Fault::new(format!("{} is not a valid URL: {error}", written.origin())).fix("check its variables")
    })?;
    let root: Url = url.origin().ascii_serialization().parse().map_err(Fault::new)?;
    let pool = Pool::open(tls, TIMEOUT, TIMEOUT)?;
    let connection = pool.connection(&root).await?;
    let answer = connection.send(Request::new(Method::HEAD, &root)).await;
    answer.map(drop).map_err(|error| unreachable(&Label { written: Some(written), url: &url }, &error))
}

/// Checks that the sink could start here: its variables are set, its secrets and TLS files are valid, and `auth` can
/// get a credential.
pub async fn check_options(options: &Rest) -> Result<(), Fault> {
    Webhook::open(String::new(), options, None)?.endpoint.check_auth().await
}
