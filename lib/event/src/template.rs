//! Text with `{placeholders}` that an event fills in.

use std::{borrow::Cow, fmt};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Doc, Event, Value, date_text, text};

/// All but RFC 3986's unreserved characters.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// URL parsers read both of these as a slash, and skip each of the next.
const SLASHES: [char; 2] = ['/', '\\'];
const UNSEEN: [char; 3] = ['\t', '\n', '\r'];
const SCALARS: [&str; 8] = ["db", "collection", "op", "transition", "source", "id", "time", "version"];
const DOCUMENTS: [&str; 6] = ["key", "document", "before", "changes", "details", "payload"];

/// `{{` and `}}` stand for braces. `${VAR}` is literal text, for [`Template::map_literals`] to resolve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    /// The text before the first placeholder.
    head: String,
    /// Each placeholder, and the text after it.
    tail: Vec<(Placeholder, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'t> {
    Literal(&'t str),
    /// `{db}` has the root `db` and no path; `{document.a.b}` has `document` and `a.b`.
    Placeholder {
        root: &'t str,
        path: Option<&'t str>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Placeholder {
    root: &'static str,
    path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("a `{{` is never closed; write `{{{{` for a literal brace")]
    Unclosed,
    #[error("a `}}` closes nothing; write `}}}}` for a literal brace")]
    Unopened,
    #[error(
        "unknown placeholder `{{{0}}}`; use {{db}}, {{collection}}, {{op}}, {{source}}, {{id}}, {{time}}, {{version}}, \
         {{transition}}, or a path under key, document, before, changes, details or payload, such as {{document.status}}"
    )]
    Unknown(String),
    #[error("a placeholder may not be part of a URL's scheme, host or port; put it after the `/` that starts the path")]
    InHost,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RenderError {
    #[error("the event has no value for `{0}`")]
    Missing(String),
    #[error("the value of `{0}` makes an empty, `.` or `..` segment, which would change the URL's path")]
    Climbs(String),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

impl Template {
    pub fn parse(source: &str) -> Result<Self, TemplateError> {
        let mut template = Self { head: String::new(), tail: Vec::new() };
        let mut rest = source;
        while let Some(next) = rest.chars().next() {
            let literal = template.tail.last_mut().map_or(&mut template.head, |(_, after)| after);
            let closed = || rest.find('}').map(|end| end + 1).ok_or(TemplateError::Unclosed);
            let taken = if rest.starts_with("{{") || rest.starts_with("}}") {
                literal.push(next);
                2
            } else if rest.starts_with("${") {
                literal.push_str(&rest[..closed()?]);
                closed()?
            } else if next == '{' {
                template.tail.push((Placeholder::parse(&rest[1..closed()? - 1])?, String::new()));
                closed()?
            } else if next == '}' {
                return Err(TemplateError::Unopened);
            } else {
                literal.push(next);
                next.len_utf8()
            };
            rest = &rest[taken..];
        }
        Ok(template)
    }

    /// The words that a placeholder can begin with.
    pub fn roots() -> impl Iterator<Item = &'static str> {
        SCALARS.into_iter().chain(DOCUMENTS)
    }

    /// For text that may have braces of its own. All that is not exactly a placeholder stays as it is, `{{id}}` too.
    pub fn parse_lenient(source: &str) -> Self {
        let mut template = Self { head: String::new(), tail: Vec::new() };
        for (at, piece) in source.split('{').enumerate() {
            let literal = template.tail.last_mut().map_or(&mut template.head, |(_, after)| after);
            let found = piece.split_once('}').filter(|(name, after)| {
                let is_doubled = literal.ends_with('{') && after.starts_with('}');
                at > 0 && !is_doubled && name.trim() == *name && !name.contains(char::is_control)
            });
            match found.and_then(|(name, after)| Some((Placeholder::parse(name).ok()?, after.to_owned()))) {
                Some(found) => template.tail.push(found),
                None => literal.extend([if at > 0 { "{" } else { "" }, piece]),
            }
        }
        template
    }

    /// Rewrites the text between the placeholders. Braces in the result stay text.
    pub fn map_literals<E>(&self, mut map: impl FnMut(&str) -> Result<String, E>) -> Result<Self, E> {
        let head = map(&self.head)?;
        let tail = self.tail.iter().map(|(placeholder, after)| Ok((placeholder.clone(), map(after)?)));
        Ok(Self { head, tail: tail.collect::<Result<_, E>>()? })
    }

    /// The whole text, if it has no placeholder.
    pub fn as_literal(&self) -> Option<&str> {
        self.tail.is_empty().then_some(&self.head)
    }

    /// The text before the first placeholder.
    pub fn prefix(&self) -> &str {
        &self.head
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let tail = self.tail.iter().flat_map(|(Placeholder { root, path }, after)| {
            [Part::Placeholder { root, path: path.as_deref() }, Part::Literal(after)]
        });
        std::iter::once(Part::Literal(&self.head)).chain(tail).filter(|part| *part != Part::Literal(""))
    }

    /// Whether two events of one document can render differently, because more than the namespace and `_id` is used.
    pub fn depends_on_document(&self) -> bool {
        self.tail.iter().any(|(placeholder, _)| !placeholder.is_stable())
    }

    /// Checks that no value can choose the host. Call it once `${VAR}`s are resolved.
    pub fn check_url(&self) -> Result<(), TemplateError> {
        let after_scheme = self
            .head
            .split_once("://")
            .map(|(_, rest)| rest.trim_start_matches(|c| SLASHES.contains(&c) || UNSEEN.contains(&c)));
        let host_ended = after_scheme.is_some_and(|rest| rest.contains(['/', '?', '#']));
        if host_ended || self.tail.is_empty() { Ok(()) } else { Err(TemplateError::InHost) }
    }

    pub fn render(&self, event: &Event) -> Result<String, RenderError> {
        let mut out = self.head.clone();
        for (placeholder, after) in &self.tail {
            out.push_str(&placeholder.value(event)?);
            out.push_str(after);
        }
        Ok(out)
    }

    /// Renders a missing value as nothing. None if all of them are missing or blank.
    pub fn render_present(&self, event: &Event) -> Option<String> {
        let (mut out, mut has_value) = (self.head.clone(), false);
        for (placeholder, after) in &self.tail {
            let value = placeholder.value(event).unwrap_or_default();
            has_value |= !value.trim().is_empty();
            out.extend([&*value, after.as_str()]);
        }
        has_value.then_some(out)
    }

    /// Renders with each value percent-encoded, and refuses one that would lead to another path or host.
    pub fn render_url(&self, event: &Event) -> Result<String, RenderError> {
        self.check_url()?;
        let mut url = self.head.clone();
        let mut starts = Vec::with_capacity(self.tail.len());
        for (placeholder, after) in &self.tail {
            starts.push(url.len());
            url.extend(utf8_percent_encode(&placeholder.value(event)?, ENCODED));
            url.push_str(after);
        }
        let path = &url[..url.find(['?', '#']).unwrap_or(url.len())];
        let trimmed = url.trim_end_matches(|c| c <= ' ').len();
        for (start, (placeholder, _)) in starts.into_iter().zip(&self.tail).filter(|(start, _)| *start <= path.len()) {
            let from = path[..start].rfind(SLASHES).map_or(0, |slash| slash + 1);
            let segment =
                path[from..path.len().min(trimmed)].split(SLASHES).next().unwrap_or_default().replace(UNSEEN, "");
            // URL parsers read `%2e` as a dot here, so encoding it would not help.
            if ["", ".", "..", "%2e", "%2e.", ".%2e", "%2e%2e"].iter().any(|dots| segment.eq_ignore_ascii_case(dots)) {
                return Err(RenderError::Climbs(placeholder.to_string()));
            }
        }
        Ok(url)
    }
}

impl Placeholder {
    fn parse(name: &str) -> Result<Self, TemplateError> {
        let (root, path) = name.trim().split_once('.').map_or((name.trim(), None), |(root, path)| (root, Some(path)));
        let known = match path {
            None => SCALARS.iter().chain(&DOCUMENTS).find(|&&known| known == root),
            Some(path) if path.split('.').any(str::is_empty) || path.contains('{') => None,
            Some(_) => DOCUMENTS.iter().find(|&&known| known == root),
        };
        Ok(Self { root: known.ok_or_else(|| TemplateError::Unknown(name.into()))?, path: path.map(Into::into) })
    }

    fn is_stable(&self) -> bool {
        let under_id = self.path.as_deref().is_some_and(|path| path.split('.').next() == Some("_id"));
        matches!(self.root, "db" | "collection" | "source") || (self.root == "key" && under_id)
    }

    fn value<'e>(&self, event: &'e Event) -> Result<Cow<'e, str>, RenderError> {
        let inside = |root: Option<Value<'_>>| {
            let value = self.path.as_deref().map_or(root, |path| find(root?, path))?;
            // Null is a valid `_id`. Anywhere else it stands for no value.
            (self.root == "key" || !value.is_null()).then(|| text(value).into())
        };
        let value = match self.root {
            "db" => Some(event.namespace.db.as_str().into()),
            "collection" => Some(event.namespace.collection.as_str()).filter(|name| !name.is_empty()).map(Cow::from),
            "source" => Some(event.namespace.source.as_str().into()),
            "op" => Some(event.op.name().into()),
            "transition" => event.transition.and_then(crate::Transition::name).map(Cow::from),
            "id" => Some(event.id.to_string().into()),
            "time" => Some(date_text(event.time).into()),
            "version" => Some(event.version.to_string().into()),
            "key" => inside(event.key.as_ref().map(Doc::value)),
            "document" => inside(event.document.as_ref().map(Doc::value)),
            "before" => inside(event.before.as_ref().map(Doc::value)),
            "changes" => inside(event.changes.as_ref().map(Doc::value)),
            "details" => inside(event.shown_details().as_ref().map(Doc::value)),
            _ => inside(event.payload.as_ref().map(|payload| payload.get())),
        };
        value.ok_or_else(|| RenderError::Missing(self.to_string()))
    }
}

/// Shard keys and updated fields have flat names with dots in them, so those are tried too.
fn find<'a>(root: Value<'a>, path: &str) -> Option<Value<'a>> {
    let nested = path.split_once('.').and_then(|(first, rest)| find(root.get(first)?, rest));
    nested.or_else(|| root.get(path))
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.head)?;
        self.tail.iter().try_for_each(|(placeholder, after)| write!(f, "{placeholder}{after}"))
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{{{}.{path}}}", self.root),
            None => write!(f, "{{{}}}", self.root),
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;
    use crate::{EventId, Namespace, Op};

    fn url(template: &str, value: &str) -> Result<String, RenderError> {
        let namespace = Namespace { db: "shop".into(), collection: "a b".into(), ..Namespace::default() };
        let mut event = Event::new(EventId(1), Op::Insert, namespace.into());
        event.key = Some(rawdoc! {"_id": 7.0, "region.code": "eu"}.into());
        event.document = Some(rawdoc! {"v": value, "none": null}.into());
        Template::parse(template)?.render_url(&event)
    }

    #[test]
    fn values_are_encoded() {
        let rendered = url("http://h/{collection}/{key._id}/{key.region.code}?q={document.v}&{{}}", "../é?#&");
        assert_eq!(rendered.unwrap(), "http://h/a%20b/7/eu?q=..%2F%C3%A9%3F%23%26&{}");
    }

    #[test]
    fn a_value_cannot_choose_the_host_or_climb_the_path() {
        for template in [
            "http://h{document.v}",
            "http://{db}/x",
            "{document.v}",
            "http:///{db}",
            "http://\\/{db}",
            "http://\n/{db}",
        ] {
            assert_eq!(url(template, "x"), Err(TemplateError::InHost.into()), "{template}");
        }
        for (template, value) in [
            ("http://h/a/{document.v}/b", ".."),
            ("http://h/.{document.v}", "."),
            ("http://h/a/{document.v}?b", ""),
            ("http://h/a\\{document.v}", ".."),
            ("http://h/a/{document.v}\t/b", ".."),
            ("http://h/a/{document.v} ", ".."),
        ] {
            assert_eq!(url(template, value), Err(RenderError::Climbs("{document.v}".into())));
        }
        assert_eq!(url("http://h/?to=/{document.v}", "..").unwrap(), "http://h/?to=/..");
    }

    #[test]
    fn mistakes_are_named() {
        assert_eq!(url("http://h/{document.none}", ""), Err(RenderError::Missing("{document.none}".into())));
        assert_eq!(Template::parse("{colection}"), Err(TemplateError::Unknown("colection".into())));
        assert_eq!(Template::parse("{db"), Err(TemplateError::Unclosed));
    }

    #[test]
    fn only_the_namespace_and_the_id_are_the_same_for_all_of_a_documents_events() {
        let depends = |text| Template::parse(text).unwrap().depends_on_document();
        assert!(!depends("${PREFIX}{db}.{collection}-{key._id.part}"));
        assert!(depends("{key.region}") && depends("{document._id}") && depends("{op}"));
    }
}
