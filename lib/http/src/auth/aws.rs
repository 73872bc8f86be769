//! AWS Signature Version 4, with keys from the SDK's default chain.

use std::time::{Duration, SystemTime};

use aws_config::{Region, default_provider::credentials::DefaultCredentialsChain};
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_sigv4::{
    http_request::{
        PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
        UriPathNormalizationMode, sign,
    },
    sign::v4::SigningParams,
};
use hyper::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, HOST, HeaderName, HeaderValue},
};
use opgate_fault::Fault;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use url::Position;

use super::{Issued, Secret};
use crate::Request;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Keys that do not expire are taken to last this long, so that a changed profile is noticed.
const DEFAULT_LIFE: Duration = Duration::from_secs(900);
const ENCODED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
const THROTTLED: &[&str] = &[
    "Throttling",
    "Throttled",
    "RequestThrottled",
    "TooManyRequests",
    "ProvisionedThroughputExceeded",
    "RequestLimitExceeded",
];
const DENIED: &[&str] = &[
    "AccessDenied",
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidClientTokenId",
    "InvalidSignature",
    "InvalidToken",
    "NotAuthorized",
    "RequestExpired",
    "UnrecognizedClient",
];

#[derive(Clone)]
pub struct Scope {
    pub region: String,
    pub service: String,
}

pub struct Keys {
    scope: Scope,
    credentials: Credentials,
}

impl Scope {
    pub(super) async fn keys(&self) -> Result<Issued, Fault> {
        let load = async {
            // A new chain each time, because a chain reads the profile's files only once.
            let chain = DefaultCredentialsChain::builder().region(Region::new(self.region.clone())).build().await;
            chain.provide_credentials().await.map_err(|error| error.to_string())
        };
        let loaded = tokio::time::timeout(TIMEOUT, load).await.unwrap_or_else(|_| Err("it took too long".to_owned()));
        let credentials = loaded.map_err(|cause| {
            Fault::new(format!("cannot get AWS credentials: {cause}"))
                .fix("give this service a role, a profile, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        })?;
        let left = |expiry: SystemTime| expiry.duration_since(SystemTime::now()).unwrap_or_default();
        let life = credentials.expiry().map_or(DEFAULT_LIFE, left);
        Ok((Secret::Aws(Keys { scope: self.clone(), credentials }), Some(life)))
    }
}

/// Several AWS services answer 400 to what is no fault of the request. This is the usual status for such an answer.
pub(super) fn usual_status(headers: &HeaderMap, body: &[u8]) -> Option<StatusCode> {
    let (json, text) = (crate::answer::parse(body).unwrap_or_default(), String::from_utf8_lossy(body));
    let in_header = headers.get("x-amzn-errortype").and_then(|value| value.to_str().ok());
    let in_xml = || Some(text.split_once("<Code>")?.1.split_once('<')?.0);
    let name = in_header.or(json["__type"].as_str()).or_else(in_xml)?;
    // It may be written as `namespace#Name:url`.
    let name = name.split(':').next()?.rsplit('#').next()?;
    let name = name.strip_suffix("Exception").unwrap_or(name);
    let statuses = [(THROTTLED, StatusCode::TOO_MANY_REQUESTS), (DENIED, StatusCode::FORBIDDEN)];
    statuses.into_iter().find(|(names, _)| names.contains(&name)).map(|(_, status)| status)
}

impl Keys {
    pub fn session_token(&self) -> Option<&str> {
        self.credentials.session_token()
    }

    pub fn sign(&self, request: &mut Request<'_>) -> Result<(), Fault> {
        let headers = self.signature(request, SystemTime::now());
        let fault = || Fault::new("cannot sign the request for AWS").fix("check `url`, and the keys for line breaks");
        request.headers.extend(headers.ok_or_else(fault)?);
        Ok(())
    }

    fn signature(&self, request: &Request<'_>, time: SystemTime) -> Option<Vec<(HeaderName, HeaderValue)>> {
        let (url, mut settings) = (request.url, SigningSettings::default());
        let mut path = url.path().to_owned();
        if matches!(self.scope.service.as_str(), "s3" | "aoss") {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        // S3 signs the object's key, encoded once. The other services encode the path as it is sent.
        if self.scope.service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            path = percent_encode(&Vec::from_iter(percent_decode_str(url.path())), ENCODED_IN_PATHS).to_string();
        }
        let (host, query) =
            (&url[Position::BeforeHost..Position::AfterPort], &url[Position::AfterPath..Position::AfterQuery]);
        let uri = format!("{}://{host}{path}{query}", url.scheme());
        // A proxy may change the other headers, such as `traceparent`.
        let is_signed = |name: &HeaderName| name == HOST || name == CONTENT_TYPE || name.as_str().starts_with("x-amz-");
        let headers = request.headers.iter().filter(|(name, _)| is_signed(name));
        let headers = headers.filter_map(|(name, value)| Some((name.as_str(), str::from_utf8(value.as_bytes()).ok()?)));
        let signable =
            SignableRequest::new(request.method.as_str(), uri, headers, SignableBody::Bytes(&request.body)).ok()?;

        let identity = self.credentials.clone().into();
        let params = SigningParams::builder().identity(&identity).region(&self.scope.region).name(&self.scope.service);
        let params = params.time(time).settings(settings).build().ok()?.into();
        let (instructions, _) = sign(signable, &params).ok()?.into_parts();
        let header = |(name, value): (&str, &str)| {
            let mut value = HeaderValue::from_str(value).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        };
        instructions.headers().map(header).collect()
    }
}

#[cfg(test)]
mod tests {
    use hyper::Method;

    use super::*;

    #[test]
    fn an_error_is_known_by_its_name_and_not_by_its_message() {
        let typed =
            HeaderMap::from_iter([("x-amzn-errortype".parse().unwrap(), "ThrottlingException:x".parse().unwrap())]);
        assert_eq!(usual_status(&typed, b""), Some(StatusCode::TOO_MANY_REQUESTS));
        for (body, status) in [
            (r#"{"__type": "com.amazon.coral.service#ExpiredTokenException"}"#, Some(StatusCode::FORBIDDEN)),
            ("<Error><Code>Throttling</Code></Error>", Some(StatusCode::TOO_MANY_REQUESTS)),
            (r#"{"__type": "ValidationException", "message": "<Code>Throttling</Code>"}"#, None),
        ] {
            assert_eq!(usual_status(&HeaderMap::new(), body.as_bytes()), status, "{body}");
        }
    }

    /// `get-vanilla-query-order-key-case` of AWS's published test suite.
    #[test]
    fn the_signature_is_the_one_that_aws_publishes() {
        let credentials =
            Credentials::new("AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", None, None, "test");
        let keys = Keys { scope: Scope { region: "us-east-1".into(), service: "service".into() }, credentials };
        let url = "https://example.amazonaws.com/?Param2=value2&Param1=value1".parse().unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_440_938_160);

        let headers = keys.signature(&Request::new(Method::GET, &url), time).unwrap();

        let (_, value) = headers.iter().find(|(name, _)| name == "authorization").unwrap();
        assert!(value.to_str().unwrap().ends_with("b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500"));
    }
}
