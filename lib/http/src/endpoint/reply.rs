//! What an endpoint's answer, or the lack of one, means for the events that were sent.
//!
//! A fault names the endpoint, but never a path, a resolved variable or the answer's body: they may hold secrets or
//! parts of a document.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use opgate_config::{EnvString, Retry};
use opgate_fault::{Failure, Fault};

use super::gateway::Gateways;
use crate::{Error, ErrorKind, Method, StatusCode, Url};

pub const SEE_LOG: &str = "see the endpoint's log";
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MISROUTED_FOR: Duration = Duration::from_secs(3);

/// An endpoint as messages name it: its scheme, host and port, as the config has them.
pub struct Label<'l> {
    pub written: Option<&'l EnvString>,
    pub url: &'l Url,
}

/// How a request's failure is retried.
#[derive(Clone, Copy)]
pub struct Policy<'p> {
    pub retry: &'p Retry,
    /// Nothing is sent beside a collection event, so no other answer can show whether the endpoint works.
    pub is_collection_event: bool,
    pub gateways: &'p Gateways,
}

impl Policy<'_> {
    /// For a failure of the server. A collection event waits it out.
    fn failed(self, fault: Fault) -> Failure {
        if self.is_collection_event {
            Failure::Outage(fault)
        } else {
            Failure::Retry(fault.retry_for(self.retry.limit))
        }
    }

    /// For an answer that a gateway gives to every request while what is behind it is deployed. It takes a few tries
    /// to know whether others are accepted.
    fn misrouted(self, fault: Fault) -> Failure {
        let limit = if self.is_collection_event { self.retry.limit } else { self.retry.limit.min(MISROUTED_FOR) };
        Failure::Retry(fault.retry_for(limit))
    }
}

pub fn of_status(
    label: &Label,
    method: &Method,
    status: StatusCode,
    wait: Option<Duration>,
    policy: Policy,
) -> Result<(), Failure> {
    let fault = |fix: &str| {
        let fault = Fault::new(format!("{label} answered {status}")).fix(fix);
        wait.into_iter().fold(fault, Fault::retry_after)
    };
    let may_be_gone = method == Method::DELETE && matches!(status.as_u16(), 404 | 410);
    match status.as_u16() {
        200..=299 => policy.gateways.note_success(label.url),
        300..=399 | 404 | 405 | 410 if !may_be_gone => policy.gateways.note_failure(label.url),
        _ => {}
    }
    Err(match status.as_u16() {
        200..=299 => return Ok(()),
        401 => Failure::Outage(fault("check the credentials in `auth`, `headers` and `secret`")),
        407 => Failure::Outage(fault("check the login in HTTP_PROXY or ALL_PROXY, or list the host in NO_PROXY")),
        408 | 425 => Failure::Outage(fault("check the endpoint and the network")),
        429 => Failure::Outage(fault("if it keeps happening, set `rate_limit` or lower `concurrency`")),
        503 if wait.is_some() => Failure::Outage(fault("wait for the endpoint")),
        listed if policy.retry.statuses.contains(&listed) => {
            Failure::Retry(fault(SEE_LOG).retry_for(policy.retry.limit))
        }
        _ if may_be_gone && policy.gateways.is_in_doubt(label.url) => policy.failed(fault(SEE_LOG)),
        _ if may_be_gone => return Ok(()),
        300..=399 => policy.misrouted(fault("redirects are not followed; set `url` to the final address")),
        404 | 405 | 410 => policy.misrouted(fault("check the path in `url`, and `method`")),
        403 => policy.failed(fault("check the credentials in `auth`, `headers` and `secret`, and what they may do")),
        413 => Failure::SplitBatch(fault("raise the endpoint's size limit, or send less with a `transform`")),
        400..=499 => Failure::SplitBatch(fault(&format!("{SEE_LOG} for why, then replay the dead letter"))),
        _ => policy.failed(fault(SEE_LOG)),
    })
}

/// For a 400 by which AWS means 429 or 403.
pub fn of_aws_refusal(label: &Label, meant: StatusCode, policy: Policy) -> Failure {
    let fault = |why: &str| Fault::new(format!("{label} answered 400, {why}"));
    if meant == StatusCode::TOO_MANY_REQUESTS {
        Failure::Outage(
            fault("to slow requests down").fix("if it keeps happening, set `rate_limit` or lower `concurrency`"),
        )
    } else {
        policy
            .failed(fault("refusing the AWS credentials").fix("check the keys, their policy, `auth.aws` and the clock"))
    }
}

pub fn of_error(label: &Label, error: &Error, policy: Policy) -> Failure {
    if error.kind == ErrorKind::Invalid {
        return Failure::DeadLetter(
            Fault::new(format!("the URL for {label} is not valid")).fix("check `url` or `target`"),
        );
    }
    let fault = unreachable(label, error);
    if error.kind == ErrorKind::Connect || is_about_certificates(&error.cause) {
        Failure::Outage(fault)
    } else {
        policy.failed(fault)
    }
}

pub fn unreachable(label: &Label, error: &Error) -> Fault {
    if error.kind == ErrorKind::Timeout {
        return Fault::new(format!("{label} did not answer in time")).fix("check the endpoint, or raise `timeout`");
    }
    let mut cause = error.cause.clone();
    let fix = match cause.as_str() {
        _ if error.is_from_proxy => Error::PROXY_FIX,
        cause if cause.contains("UnknownIssuer") || cause.contains("CaUsedAsEndEntity") => {
            "if its certificate is self-signed or from a private authority, set `tls.ca_file`"
        }
        cause if cause.contains("invalid peer certificate") => "check the server's certificate, and `tls.ca_file`",
        cause if is_about_certificates(cause) => {
            "it wants a client certificate; check `tls.cert_file` and `tls.key_file`"
        }
        _ => "check that it is running, and that the URL's scheme, host and port are right",
    };
    if let Some(host) = label.url.host_str().filter(|host| !label.to_string().contains(host)) {
        cause = cause.replace(host, "…");
    }
    let what = if error.kind == ErrorKind::Connect { "cannot connect to" } else { "lost the connection to" };
    Fault::new(format!("{what} {label}: {cause}")).fix(fix)
}

/// In TLS 1.3 a server refuses a client's certificate only after the connection seems to be established.
fn is_about_certificates(cause: &str) -> bool {
    cause.contains("fatal alert") && (cause.contains("Certificate") || cause.contains("UnknownCA"))
}

/// Seconds or an HTTP date.
pub fn retry_after(value: &str, now: Timestamp) -> Option<Duration> {
    let until = |date| Duration::try_from(now.duration_until(date)).unwrap_or_default();
    let by_date = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok().map(until);
    Some(value.trim().parse().ok().map(Duration::from_secs).or_else(by_date)?.min(MAX_RETRY_AFTER))
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.written {
            Some(written) => f.write_str(&written.origin()),
            None => f.write_str(&self.url.origin().ascii_serialization()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let now = "2026-03-01T10:15:00Z".parse().unwrap();
        for (value, seconds) in [
            ("7", Some(7)),
            ("Sun, 01 Mar 2026 10:15:30 GMT", Some(30)),
            ("Sun, 01 Mar 2026 10:00:00 GMT", Some(0)),
            ("99999999999", Some(3600)),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(retry_after(value, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
