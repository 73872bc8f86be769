//! The grammar as the tables of docs/config.md.

use super::{Key, Section, Shape, root::sections};

/// Markdown: a heading and a table for each section of the schema.
pub fn reference() -> String {
    sections().into_iter().map(section).collect::<Vec<_>>().join("\n")
}

fn section(section: &Section) -> String {
    let heading = format!("### {}\n\n{}\n", section.name, section.about);
    if section.keys.is_empty() {
        return heading;
    }
    let rows: String = section.keys.iter().map(row).collect();
    format!("{heading}\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n{rows}")
}

fn row(key: &Key) -> String {
    let default = match key.default {
        Some(default) => format!("`{default}`"),
        None if key.required => "required".to_owned(),
        None => String::new(),
    };
    format!("| `{}` | {} | {default} | {} |\n", key.name, shape(key.shape), key.about)
}

fn shape(of: Shape) -> String {
    match of {
        Shape::Text => "text".to_owned(),
        Shape::Flag => "boolean".to_owned(),
        Shape::Count(most) => format!("1 to {most}"),
        Shape::Duration => "duration".to_owned(),
        Shape::Size => "size".to_owned(),
        Shape::Choice(choices) => format!("`{}`", choices.join("`, `")),
        Shape::Document => "mapping".to_owned(),
        Shape::Query => "mapping or text".to_owned(),
        Shape::Any => "any".to_owned(),
        Shape::Section(section) | Shape::OneKey(section) => format!("[{0}](#{0})", section.name),
        Shape::List(item) => format!("list of {}", shape(*item)),
        Shape::OneOrList(item) => format!("{}, or a list", shape(*item)),
        Shape::Named(value) => format!("name to {}", shape(*value)),
    }
}
