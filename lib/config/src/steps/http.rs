//! The `http` step.

use crate::request::{AUTH, BODY, KEEP_RESPONSE, RATE_LIMIT, RETRY, SECRET, SUCCESS, TEMPLATED_HEADERS};
use crate::{Body, Encoding, EndpointOptions, NamespacePattern, TestAnswer, component::*};

pub(super) static KEYS: Section = Section {
    name: "http",
    about: "Calls an API for each event that has a document, and puts its JSON answer in the document.",
    keys: &[
        required("url", Text, "A template. Values are percent-encoded, and cannot change the host or climb the path."),
        required("as", Text, "The field that takes the answer."),
        preset("method", Text, "POST", "GET and HEAD carry no body."),
        TEMPLATED_HEADERS,
        BODY,
        choice("format", &["plain", "extended", "form", "text"], "How the body is written, as for a `rest` sink."),
        AUTH,
        SUCCESS,
        optional("cache", Shape::Duration, "How long an answer is reused for the same request."),
        ONLY_FOR,
        preset("concurrency", Shape::Count(4096), "16", "Requests in flight from each replica."),
        TIMEOUT,
        RETRY,
        KEEP_RESPONSE,
        RATE_LIMIT,
        SECRET,
        TLS,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub url: EnvTemplate,
    /// `as`
    pub into: String,
    /// Upper case.
    pub method: String,
    pub body: Option<Body>,
    pub encoding: Encoding,
    pub cache: Option<Duration>,
    /// Empty if the step applies to all namespaces.
    pub namespaces: Vec<NamespacePattern>,
    pub concurrency: usize,
    pub endpoint: EndpointOptions,
    /// Set only while a test runs.
    pub test_answer: Option<TestAnswer>,
}

impl StepType for Http {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let url = fields.read("url", |url| request::url(url).and_then(|_| url.template()));
        let (into, method) = (fields.read("as", Field::path), fields.read("method", request::method));
        let encoding = fields.choice("format", &Encoding::ALL);
        let body = Body::read(fields, method.as_deref(), encoding);
        let (cache, concurrency) = (fields.optional("cache", Field::duration), fields.count("concurrency"));
        let (namespaces, endpoint) = (fields.several("namespace", Field::namespace), EndpointOptions::read(fields));
        Some(Http {
            url: url?,
            into: into?,
            method: method?,
            body: body?,
            encoding: encoding?,
            cache: cache?,
            namespaces: namespaces?,
            concurrency: concurrency?,
            endpoint: endpoint?,
            test_answer: None,
        })
    }

    /// Headers and credentials are left out, so that a new key does not make a call for every document.
    fn rescan_key(&self) -> Option<Vec<String>> {
        let body = self.body.as_ref().map(|body| body.written().to_string()).unwrap_or_default();
        let own = [self.url.text().written().to_owned(), self.method.clone(), body, self.into.clone()];
        Some(own.into_iter().chain(self.namespaces.iter().map(ToString::to_string)).collect())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, path: &str) -> bool {
        super::lookup::overlap(&self.into, path)
    }

    fn may_have_effects(&self) -> bool {
        true
    }

    fn server(&self) -> Option<Server<'_>> {
        Some(Server::Http(self.url.text(), &self.endpoint.tls))
    }
}
