//! Reads a query as mongosh and Compass write it, into the tree that YAML and Extended JSON would give.
//!
//! Nothing is evaluated, so a text means the same in every service and at any time.

mod constructors;
mod scanner;

pub use constructors::{instant, is_constructor};
use scanner::{Parsed, Scanner, SyntaxError};

use crate::{
    characters::{quoted, shown},
    tree::{Node, Value},
};

const MAX_DEPTH: usize = 128;
/// The methods whose first argument is a query or a pipeline.
const METHODS: [&str; 6] = [".find", ".findOne", ".countDocuments", ".count", ".aggregate", ".watch"];

/// Parses a mapping or a list. The outer braces are optional, and it may be wrapped in `db.orders.find(…)`.
pub fn query(text: &str, start: &Node) -> Parsed {
    let mut scanner = Scanner::new(text, start);
    scanner.skip_code_fence();
    let (mut call, name) = scanner.try_call_name();
    let is_call = METHODS.iter().any(|method| name.ends_with(method)) && call.take('(');
    if is_call {
        scanner = call;
    }
    let query = match scanner.peek() {
        Some('{' | '[') => value(&mut scanner, 0)?,
        Some(_) => mapping(&mut scanner, is_call.then_some(')'), 0)?,
        None => return scanner.fail("expected a query"),
    };
    if is_call {
        scanner.expect(')')?;
    }
    scanner.take(';');
    scanner.skip_code_fence();
    scanner.end().map(|()| query)
}

/// The value that `text` begins with, and the text that it takes up.
pub fn leading_value<'t>(text: &'t str, start: &Node) -> Parsed<(Node, &'t str)> {
    let mut scanner = Scanner::new(text, start);
    let node = value(&mut scanner, 0)?;
    Ok((node, &text[..text.len() - scanner.rest().len()]))
}

fn value(scanner: &mut Scanner, depth: usize) -> Parsed {
    if depth > MAX_DEPTH {
        return scanner.fail(format!("it is nested deeper than {MAX_DEPTH} levels"));
    }
    let at = scanner.position();
    if scanner.take('{') {
        let entries = mapping(scanner, Some('}'), depth)?;
        scanner.expect('}')?;
        Ok(at.holding(entries.value))
    } else if scanner.take('[') {
        Ok(at.list(values(scanner, ']', depth)?))
    } else if let Some(text) = scanner.string()? {
        Ok(at.quoted(&text))
    } else if let Some((pattern, flags)) = scanner.regex()? {
        Ok(constructors::regex(&at, pattern, flags))
    } else {
        word_or_call(scanner, &at, depth)
    }
}

fn word_or_call(scanner: &mut Scanner, at: &Node, depth: usize) -> Parsed {
    let (mut call, name) = scanner.try_call_name();
    if !name.is_empty() && call.take('(') {
        *scanner = call;
        let arguments = values(scanner, ')', depth)?;
        return constructors::call(at, name, &arguments).map_err(|cause| SyntaxError { at: at.clone(), cause });
    }
    Ok(at.standing_in(match scanner.word(false) {
        "" => return scanner.fail("expected a value"),
        "None" | "undefined" => "null",
        "NaN" => ".nan",
        "Infinity" => ".inf",
        "-Infinity" => "-.inf",
        word => word,
    }))
}

/// The entries up to `close`, which is left unread, or else up to the end.
fn mapping(scanner: &mut Scanner, close: Option<char>, depth: usize) -> Parsed {
    let (at, mut entries) = (scanner.position(), Vec::new());
    while scanner.peek().is_some_and(|next| Some(next) != close) {
        let start = scanner.position();
        let key = match scanner.string()? {
            Some(name) => start.quoted(&name),
            None => match scanner.word(true) {
                "" => return scanner.fail("expected a field's name"),
                name => start.standing_in(name),
            },
        };
        scanner.expect(':')?;
        entries.push((key, value(scanner, depth + 1)?));
        if !scanner.take(',') {
            break;
        }
    }
    Ok(at.map(entries))
}

/// The values up to `close`, which is read too.
fn values(scanner: &mut Scanner, close: char, depth: usize) -> Parsed<Vec<Node>> {
    let mut items = Vec::new();
    while scanner.peek() != Some(close) {
        items.push(value(scanner, depth + 1)?);
        if !scanner.take(',') {
            break;
        }
    }
    scanner.expect(close).map(|()| items)
}

/// Prints a tree as flow YAML, which means the same in mongosh's syntax.
pub fn spelling(node: &Node) -> String {
    match &node.value {
        Value::Scalar { text, plain: true } => shown(text),
        Value::Scalar { text, plain: false } => quoted(text),
        Value::List(items) => format!("[{}]", items.iter().map(spelling).collect::<Vec<_>>().join(", ")),
        Value::Map(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{}: {}", spelling(key), spelling(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
    }
}
