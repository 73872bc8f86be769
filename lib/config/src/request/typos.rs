//! Warns of a mistyped placeholder in a header or a body, where it would be sent as it is.

use opgate_event::{Part, Template};

use crate::{component::*, problem::closest};

pub(super) fn warn(field: &Field, text: &str) {
    if let Some((typed, root)) = first_typo(text) {
        field.warn(
            format!("`{{{typed}}}` is not a placeholder, and is sent as it is"),
            format!("did you mean `{root}`, with no spaces? If it is text, write `# nowarn` on this line"),
        );
    }
}

/// What is between the braces, and the placeholder that it resembles.
fn first_typo(text: &str) -> Option<(String, &'static str)> {
    let template = Template::parse_lenient(text);
    let mut literals =
        template.parts().filter_map(|part| if let Part::Literal(text) = part { Some(text) } else { None });
    literals.find_map(|literal| {
        literal.match_indices('{').filter(|(at, _)| !literal[..*at].ends_with(['{', '$'])).find_map(|(at, _)| {
            let typed = literal[at + 1..].split_once('}')?.0;
            let is_name = typed.trim().chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
            let word = typed.trim().split('.').next().filter(|word| is_name && word.len() > 1)?;
            let shortened = || Template::roots().find(|root| typed.contains('.') && root.starts_with(word));
            Some((typed.to_owned(), closest(word, Template::roots()).or_else(shortened)?))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_resembles_a_placeholder_is_a_typo() {
        for text in ["{documnet.name}", "{op} {doc.name}", "{ document.name }", "{Id}"] {
            assert!(first_typo(text).is_some(), "{text}");
        }
        for text in ["{document.name}", "{{id}}", "${ID}", r#"{"id": 1}"#, "{tenant}", "{}", "{"] {
            assert_eq!(first_typo(text), None, "{text}");
        }
    }
}
