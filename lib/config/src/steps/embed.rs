//! The `embed` step.

use opgate_event::Template;

use crate::request::{AUTH, KEEP_RESPONSE, RATE_LIMIT};
use crate::{EndpointOptions, NamespacePattern, TestAnswer, component::*};

pub(super) static KEYS: Section = Section {
    name: "embed",
    about: "Puts the vector of a text in the document. Vectors are cached in the state database.",
    keys: &[
        required("url", Text, "An OpenAI-compatible endpoint, such as `https://api.openai.com/v1/embeddings`."),
        required("model", Text, "The model's name."),
        required("text", Text, "A template, in which a missing value is empty."),
        required("as", Text, "The field that takes the vector."),
        optional("max_chars", Shape::Count(16 << 20), "Cut the text to this many characters."),
        optional("dimensions", Shape::Count(65_536), "The length to ask for. Any other is a dead letter."),
        preset("batch_size", Shape::Count(2048), "32", "The most texts in one request."),
        HEADERS,
        AUTH,
        ONLY_FOR,
        preset("concurrency", Shape::Count(4096), "4", "Requests in flight from each replica."),
        TIMEOUT,
        KEEP_RESPONSE,
        RATE_LIMIT,
        TLS,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub url: EnvString,
    pub model: String,
    pub text: Template,
    /// `as`
    pub into: String,
    pub max_chars: Option<usize>,
    pub dimensions: Option<usize>,
    pub batch_size: usize,
    /// Empty if the step applies to all namespaces.
    pub namespaces: Vec<NamespacePattern>,
    pub concurrency: usize,
    pub endpoint: EndpointOptions,
    /// Set only while a test runs.
    pub test_answer: Option<TestAnswer>,
}

impl StepType for Embed {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let (url, model) = (fields.read("url", request::url), fields.read("model", Field::string));
        let (text, into) = (fields.read("text", text), fields.read("as", Field::path));
        let [max_chars, dimensions] = ["max_chars", "dimensions"].map(|key| fields.optional(key, |_| fields.count(key)));
        let (batch_size, concurrency) = (fields.count("batch_size"), fields.count("concurrency"));
        let (namespaces, endpoint) = (fields.several("namespace", Field::namespace), EndpointOptions::read_basic(fields));
        let is_template = |value: &EnvString| value.shown_template().as_literal().is_none();
        if endpoint.as_ref()?.headers.iter().any(|(_, value)| is_template(value)) {
            return fields.get("headers")?.fail("one request holds many events, so a header can have no placeholder", "remove it");
        }
        Some(Embed {
            url: url?,
            model: model?,
            text: text?,
            into: into?,
            max_chars: max_chars?,
            dimensions: dimensions?,
            batch_size: batch_size?,
            namespaces: namespaces?,
            concurrency: concurrency?,
            endpoint: endpoint?,
            test_answer: None,
        })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        let numbers = [self.max_chars, self.dimensions].map(|number| number.unwrap_or(0).to_string());
        let own = [self.model.clone(), self.text.to_string(), self.into.clone()].into_iter().chain(numbers);
        Some(own.chain(self.namespaces.iter().map(ToString::to_string)).collect())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, path: &str) -> bool {
        super::lookup::overlap(&self.into, path)
    }

    fn caches_in_state(&self) -> bool {
        true
    }

    fn server(&self) -> Option<Server<'_>> {
        Some(Server::Http(&self.url, &self.endpoint.tls))
    }
}

fn text(field: &Field) -> Option<Template> {
    field.template()?;
    match Template::parse(&field.string()?) {
        Ok(template) if template.as_literal().is_none() => Some(template),
        _ => field.fail("`text` needs a placeholder", "write it as in \"{document.name} {document.description}\""),
    }
}
