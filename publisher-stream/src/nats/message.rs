//! An event's message, and its subject. No I/O.

use bytes::Bytes;
use opgate_bus::Fault;
use opgate_config::check_subject;
use opgate_event::{Event, Part, Template};

use crate::content::{Content, render};

pub struct Message {
    pub subject: String,
    pub headers: Vec<(String, String)>,
    pub payload: Bytes,
}

/// The subject's template, in pieces, so that each value can be escaped.
pub struct Subject(Vec<Piece>);

enum Piece {
    Text(String),
    Value(Template),
}

impl Message {
    /// None if the event is not sent. An error is the cause of a dead letter.
    pub fn of(event: &Event, subject: &Subject, content: &Content) -> Result<Option<Self>, Fault> {
        if !content.is_sent(event) {
            return Ok(None);
        }
        let headers = content.headers(event);
        if let Some((name, _)) = headers.iter().find(|(_, value)| value.contains(['\r', '\n'])) {
            let cause = format!("the value of the header `{name}` has a line break, which NATS does not allow");
            return Err(Fault::new(cause).fix("correct the value, or change `headers`"));
        }
        Ok(Some(Self { subject: subject.render(event)?, headers, payload: content.value(event)?.unwrap_or_default() }))
    }
}

impl Subject {
    pub fn new(template: &Template) -> Result<Self, Fault> {
        let piece = |part| match part {
            Part::Literal(text) => Ok(Piece::Text(text.to_owned())),
            Part::Placeholder { root, path } => {
                let name = path.map_or_else(|| root.to_owned(), |path| format!("{root}.{path}"));
                Template::parse(&format!("{{{name}}}")).map(Piece::Value).map_err(Fault::new)
            }
        };
        template.parts().map(piece).collect::<Result<_, _>>().map(Self)
    }

    /// With `*` for each token that has a placeholder.
    pub fn pattern(&self) -> String {
        let marked: String =
            self.0.iter().map(|piece| if let Piece::Text(text) = piece { text.as_str() } else { "*" }).collect();
        Vec::from_iter(marked.split('.').map(|token| if token.contains('*') { "*" } else { token })).join(".")
    }

    fn render(&self, event: &Event) -> Result<String, Fault> {
        let mut subject = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => subject.push_str(text),
                Piece::Value(template) => escape(&render("subject", template, event)?, &mut subject),
            }
        }
        check_subject(&subject).map_err(|cause| {
            Fault::new(format!("`subject` cannot be used for this event: {cause}"))
                .fix("correct the value, or change `subject`")
        })?;
        Ok(subject)
    }
}

/// Percent-encodes what has a meaning in a subject, and `%` itself, so that different values stay different.
fn escape(value: &str, subject: &mut String) {
    for c in value.chars() {
        if c.is_whitespace() || c.is_control() || ".*>%".contains(c) {
            subject.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encoding::percent_encode_byte));
        } else {
            subject.push(c);
        }
    }
}

#[cfg(test)]
mod tests {
    use opgate_event::{EventId, Op};

    use super::*;

    fn subject(template: &str, value: &str) -> Option<String> {
        let mut event = Event::new(EventId(1), Op::Insert, Default::default());
        event.document = Some(bson::rawdoc! {"v": value}.into());
        Subject::new(&Template::parse(template).unwrap()).unwrap().render(&event).ok()
    }

    #[test]
    fn a_value_is_one_token_that_decodes_to_itself() {
        let (mut random, alphabet) = (fastrand::Rng::with_seed(1), Vec::from_iter("a.*>% \t\r\n\0é\u{a0}$".chars()));
        for _ in 0..2000 {
            let value: String = (0..random.usize(1..8)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let subject = subject("shop.{document.v}.x", &value).unwrap();
            let tokens = Vec::from_iter(subject.split('.'));
            assert_eq!(tokens.len(), 3, "{subject}");
            assert_eq!(percent_encoding::percent_decode_str(tokens[1]).decode_utf8().unwrap(), value);
        }
    }

    #[test]
    fn a_value_cannot_lead_to_opgates_subjects_or_to_an_empty_token() {
        for value in ["opgate", "$JS", "$KV", "_INBOX", "", &"x".repeat(3000)] {
            assert_eq!(subject("{document.v}.x", value), None, "{value}");
        }
    }
}
