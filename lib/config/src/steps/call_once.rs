//! The `call_once` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "call_once",
    about: "One request, tried until it succeeds and then remembered until its options change.",
    keys: &[
        required("url", Text, "Where to send it."),
        preset("method", Text, "PUT", "The HTTP method."),
        optional("content_type", Text, "`application/json` by default if `body` is a mapping or a list."),
        optional("body", Shape::Any, "Text, or a mapping or a list to send as JSON."),
        HEADERS,
        TLS,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct CallOnce {
    pub url: EnvString,
    /// Upper case.
    pub method: String,
    pub content_type: Option<String>,
    /// A mapping or a list in the config has become JSON, and then `content_type` defaults to `application/json`.
    pub body: Option<EnvString>,
    /// Whether `body` was a mapping or a list, so that its variables lie inside JSON strings.
    pub is_json: bool,
    pub headers: Vec<(String, EnvString)>,
    pub tls: Tls,
}

impl StepType for CallOnce {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let url = fields.read("url", request::url);
        let method = fields.read("method", request::method);
        let is_json = fields.given("body").is_some_and(|body| body.node.text().is_none());
        let body = fields.optional("body", |body| match is_json {
            true => body.usable(EnvString::new(body.json(Variables::Kept)?.to_string())),
            false => body.text(),
        });
        let content_type =
            fields.optional("content_type", |field| request::header_value(field).and_then(|_| field.string()));
        let (headers, tls) = (request::headers(fields), request::tls(fields));
        let content_type = content_type?.or_else(|| is_json.then(|| "application/json".to_owned()));
        Some(CallOnce { url: url?, method: method?, content_type, body: body?, is_json, headers: headers?, tls: tls? })
    }

    fn server(&self) -> Option<Server<'_>> {
        Some(Server::Http(&self.url, &self.tls))
    }
}
