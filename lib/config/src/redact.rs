//! A config as the API may show it: as written, but without its literal secrets. Every line keeps its number.

mod body;
mod text;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use serde_saphyr::granit_parser::{Event, Parser};
pub use text::{HIDDEN, redact_url};

use crate::{ConfigSource, tree::Node, yaml};

/// Nothing under these keys is shown, apart from variables. Nor are `call_once`'s `body` and `fields`'s `key`.
const SECRET_KEYS: [&str; 5] = ["password", "secret", "token", "api_key", "headers"];
const URL_KEYS: [&str; 2] = ["url", "uri"];
/// The words under these keys are shown in status, so they need not be hidden in a URL's path.
const NAME_KEYS: [&str; 2] = ["name", "namespace"];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Kind {
    Other,
    Name,
    Url,
    Secret,
}

/// What the keys of a config say about its scalars.
#[derive(Default)]
struct Survey {
    /// By offset. An anchor's scalar gets the strictest kind among its uses.
    kinds: HashMap<usize, Kind>,
    names: HashSet<String>,
}

impl ConfigSource {
    /// A copy without literal secrets and without the values of variables. It needs only valid YAML, so it works on a
    /// config that this build cannot check.
    pub fn redacted(&self) -> Self {
        let mut survey = Survey::default();
        let text = match yaml::parse(&self.name, &self.text, &mut Vec::new()) {
            Some(root) => {
                survey.visit(&root, "", Kind::Other);
                survey.redact(self.text.trim_start_matches('\u{feff}'))
            }
            None => text::secret(&self.text),
        };
        let mut redacted = Self::from_text(&self.name, text);
        let script = |source| text::script(source, &|word| survey.names.contains(word));
        redacted.files = self.files.iter().map(|(name, source)| (name.clone(), script(source))).collect();
        redacted
    }

    /// Each route's name, and the lines, counted from 0, from its start to whatever follows it.
    pub fn lines_of_routes(&self) -> Vec<(String, Range<usize>)> {
        let root = yaml::parse(&self.name, &self.text, &mut Vec::new()).unwrap_or_else(|| Node::at(1, 1));
        let mut entries = root.entries().iter().skip_while(|(key, _)| key.text() != Some("routes"));
        let routes = entries.next().map_or(&[][..], |(_, routes)| routes.items());
        let end = entries.next().map_or(usize::MAX, |(key, _)| key.line);
        let lines = |(route, next): (&Node, usize)| {
            let (_, name) = route.entries().iter().find(|(key, _)| key.text() == Some("name"))?;
            Some((name.text()?.to_owned(), route.line - 1..route.line.max(next - 1)))
        };
        routes.iter().zip(routes.iter().skip(1).map(|next| next.line).chain([end])).filter_map(lines).collect()
    }
}

impl Survey {
    fn visit(&mut self, node: &Node, parent: &str, kind: Kind) {
        if let Some((offset, text)) = node.offset.zip(node.text()) {
            let known = self.kinds.entry(offset).or_insert(kind);
            if kind > *known {
                *known = kind;
            }
            if kind == Kind::Name {
                self.names.extend(text.split('.').map(str::to_owned));
            }
        }
        for item in node.items() {
            self.visit(item, parent, kind);
        }
        for (key, value) in node.entries() {
            let key = key.text().unwrap_or_default();
            let is_secret = SECRET_KEYS.iter().any(|word| key.contains(word))
                || matches!((parent, key), ("call_once", "body") | ("fields", "key"));
            let own = match key {
                _ if is_secret || kind == Kind::Secret => Kind::Secret,
                _ if URL_KEYS.contains(&key) => Kind::Url,
                _ if NAME_KEYS.contains(&key) => Kind::Name,
                _ => Kind::Other,
            };
            self.visit(value, key, own);
        }
    }

    fn redact(&self, source: &str) -> String {
        let (mut shown, mut done) = (String::new(), 0);
        let is_name = |word: &str| self.names.contains(word);
        for (event, span) in Parser::new_from_str(source).map_while(Result::ok) {
            let range = span.start.byte_offset().zip(span.end.byte_offset());
            let (Event::Scalar { value, .. }, Some((start, end))) = (event, range) else { continue };
            let Some((between, scalar)) = source.get(done..start).zip(source.get(start..end)) else { continue };
            if value.is_empty() {
                continue;
            }
            shown += &text::comments(between);
            shown += &match self.kinds.get(&start) {
                Some(Kind::Secret) => text::inside_quotes(scalar, text::secret),
                Some(Kind::Url) if scalar.trim().contains('\n') => text::secret(scalar),
                Some(Kind::Url) => text::inside_quotes(scalar, |url| redact_url(url, &is_name)),
                _ => text::script(scalar, &is_name),
            };
            done = end;
        }
        shown + &text::comments(&source[done..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literal_secrets_are_hidden_and_all_else_stays() {
        for (written, shown) in [
            ("uri: mongodb://me:S@a:1,b:2/db?w=1", "uri: mongodb://#@a:1,b:2/db?w=#"),
            ("uri: 'mongodb://${USER}:${PASS}@h' ", "uri: 'mongodb://${USER}:${PASS}@h' "),
            ("uri: \"${URI:-mongodb://me:S@h}\"", "uri: \"${URI:-mongodb://#@h}\""),
            ("url: http://h/v1/SSSSSS/{key._id}?S", "url: http://h/v1/#/{key._id}?#"),
            ("{name: orders, url: 'http://h/orders'}", "{name: orders, url: 'http://h/orders'}"),
            ("url: http://me:S/S@h/a", "url: http://#"),
            ("url: ${BASE}S", "url: ${BASE}#"),
            ("é: {password: S, user: me} # why", "é: {password: #, user: me} # why"),
            ("headers: {A: 'Bearer ${T}', B: S, C: '${T:-S}'}", "headers: {A: 'Bearer ${T}', B: #, C: '${T:-#}'}"),
            ("secret: [S, \"S\"]  # was: S\nb: 1", "secret: [#, \"#\"]  # #\nb: 1"),
            ("note: &a S\npassword: *a", "note: &a #\npassword: *a"),
            ("password: |\n  S\n  S\nb: 1\n", "password: |\n  #\n  #\nb: 1\n"),
            ("call_once: {body: {a: [S]}}\nbody: 1", "call_once: {body: {a: [#]}}\nbody: 1"),
            ("fields: {key: S}\nkey: 1", "fields: {key: #}\nkey: 1"),
            ("script: f('https://u:S@h/a', apiKey = 'S')", "script: f('https://#@h/a', apiKey = '#')"),
            ("script: f({'X-Api-Key':'S'}, 'Bearer SSSSSSSS')", "script: f({'X-Api-Key':'#'}, 'Bearer #')"),
            ("a: [S\nb: S", "# #\n# #"),
        ] {
            assert_eq!(ConfigSource::from_text("", written).redacted().text.replace(HIDDEN, "#"), shown);
        }
    }

    #[test]
    fn a_route_ends_where_the_next_thing_begins() {
        let config = ConfigSource::from_text("", "routes:\n  - name: a\n    b: 1\n  - {name: b}\nbus: {}\n");
        assert_eq!(config.lines_of_routes(), [("a".to_owned(), 1..3), ("b".to_owned(), 3..4)]);
    }
}
