//! Hints about the values of a query: text that was meant as another type, and what YAML does to plain scalars.

use bson::{Bson, spec::ElementType as Kind};

use super::{hint::Hint, names, patterns::Literal};
use crate::{
    characters::{is_blank, pasted, quoted, shape, shown},
    shell::{self, spelling},
    tree::Node,
    warning::SUPPRESS,
};

/// If a field's name contains one of these, a value such as `10.50` is meant as a number.
const AMOUNTS: [&str; 8] = ["price", "total", "amount", "cost", "fee", "balance", "rate", "discount"];
const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// A scalar that a field is compared with. Messages show its `node`, never its `value`, which may come from a variable.
pub struct Operand<'o> {
    pub path: &'o str,
    /// Empty where the value follows the field's name.
    pub operator: &'o str,
    pub node: &'o Node,
    pub value: &'o Bson,
    /// The YAML file from the scalar on.
    pub source: Option<&'o str>,
}

pub fn of_scalar(operand: &Operand) -> Option<Hint> {
    let written = operand.node.text()?;
    match operand.value {
        Bson::String(text) if text != written => operand.other_type(written, text),
        Bson::String(text) => operand
            .pasted(text)
            .or_else(|| operand.shell_value(text))
            .or_else(|| operand.cut_by_comment(text))
            .or_else(|| operand.other_type(written, text))
            .or_else(|| operand.reference(text))
            .or_else(|| operand.node.is_plain().then(|| operand.plain_text(text))?),
        Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) if !written.contains("${") => operand.number(written),
        _ => None,
    }
}

impl Operand<'_> {
    fn is_range(&self) -> bool {
        matches!(self.operator, "$gt" | "$gte" | "$lt" | "$lte")
    }

    fn pasted(&self, text: &str) -> Option<Hint> {
        let (what, cleaned) = pasted(text, self.node.is_plain())?;
        let was_quoted = !self.node.is_plain() || what.starts_with("curly");
        let parsed =
            shell::leading_value(&cleaned, self.node).ok().filter(|(_, taken)| !was_quoted && *taken == cleaned);
        let fixed = parsed.map_or_else(|| quoted(&cleaned), |(node, _)| spelling(&node));
        Some(Hint::new(format!("`{}` has {what}", shown(text)), format!("write `{fixed}`")))
    }

    /// A regular expression or a constructor, which YAML reads as text.
    fn shell_value(&self, text: &str) -> Option<Hint> {
        let whole = uncut(self.node, self.source.unwrap_or_default()).unwrap_or(text);
        let is_whole = |taken: &str| taken.len() >= text.trim_end_matches([',', ';']).len();
        if let Some(literal) = Literal::leading(whole, self.node).filter(|literal| is_whole(literal.written)) {
            let mut hint = literal.hint(self.operator);
            if !literal.has_regex_syntax() {
                hint.help += &format!(", or `{}` for the text", quoted(text));
            }
            return (self.node.is_plain() || literal.has_regex_syntax()).then_some(hint);
        }
        let (name, _) = text.trim_start_matches("new ").split_once('(')?;
        // In quotes, `Long (tall)` is likely to be text.
        if !shell::is_constructor(if self.node.is_plain() { name.trim_end() } else { name }) {
            return None;
        }
        let (shows, help) = match shell::leading_value(whole, self.node) {
            Ok((node, taken)) => (if is_whole(taken) { taken } else { text }, format!("write `{}`", spelling(&node))),
            Err(error) => (whole, error.cause),
        };
        Some(Hint::new(format!("`{}` is read as text", shown(shows)), help))
    }

    fn cut_by_comment(&self, text: &str) -> Option<Hint> {
        let after = self.source.filter(|_| self.node.is_plain())?.strip_prefix(text)?.strip_prefix(" #")?;
        let rest = after.lines().next()?.trim_end();
        let is_value = rest.starts_with(|c: char| c.is_ascii_digit()) || (!rest.is_empty() && !rest.contains(' '));
        is_value.then(|| {
            let help =
                format!("write `{}`, or put a space after the `#` of a comment", quoted(&format!("{text} #{rest}")));
            Hint::new(format!("the value ends at `{}`, because ` #` begins a comment", shown(text)), help)
        })
    }

    /// An ObjectId, a date or a number that is written as a string.
    fn other_type(&self, written: &str, text: &str) -> Option<Hint> {
        let (what, kind) = if is_object_id(text) && self.operator != "ids" {
            ("ObjectId", Kind::ObjectId)
        } else if shell::instant(text).is_some() || (self.is_range() && resembles_date(text)) {
            ("date", Kind::DateTime)
        } else if self.is_range() && text.parse::<f64>().is_ok_and(f64::is_finite) {
            ("number", Kind::Double)
        } else {
            return None;
        };
        let path = shown(self.path);
        Some(Hint::guess(
            format!("`{path}` is compared with the string `{}`, which matches no {what}", shown(written)),
            format!(
                "write `{}`, or end the line with `{SUPPRESS}` if `{path}` holds strings",
                spelling_as(kind, written, text)?
            ),
        ))
    }

    /// `$status` as in an aggregation, or `$NAME` as in a shell.
    fn reference(&self, text: &str) -> Option<Hint> {
        let name = text.strip_prefix('$')?.trim_start_matches('$');
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        let help = if text.starts_with("$$") {
            "write a fixed value, or compare in a `script`".to_owned()
        } else if name == name.to_uppercase() && !name.contains('.') {
            format!("write `\"${{{name}}}\"` for an environment variable")
        } else {
            let path = shown(self.path);
            format!("to compare two fields, write `script: \"e => e.document?.{path} == e.document?.{name}\"`")
        };
        is_name.then(|| Hint::new(format!("`{}` is read as text, and stands for nothing else", shown(text)), help))
    }

    /// Text without quotes that another language would read as something else.
    fn plain_text(&self, text: &str) -> Option<Hint> {
        let message = format!("`{}` is read as text", shown(text));
        let help = |meant: &str| format!("write `{meant}`, or `{}` for the text", quoted(text));
        let comparisons = [(">=", "$gte"), ("<=", "$lte"), ("<>", "$ne"), ("<", "$lt"), (">", "$gt"), ("==", "$eq")];
        if let Some((operator, value)) =
            comparisons.iter().find_map(|(sign, name)| Some((name, text.strip_prefix(sign)?)))
        {
            return Some(Hint::new(message, help(&format!("{{{operator}: {}}}", shown(value.trim())))));
        }
        let before_comment = text.split(" //").next()?.split(" /*").next()?;
        let bare = before_comment.trim_end_matches([',', ';', ' ']);
        let digits = shape(text).trim_start_matches('9').replace("_999", "").replace(",999", "").is_empty();
        Some(match text {
            // `NO` and `ON` get no hint, because they are the codes of a country and a province.
            "yes" | "Yes" | "YES" | "on" | "On" => Hint::guess(message, help("true")),
            "no" | "No" | "off" | "Off" | "OFF" => Hint::guess(message, help("false")),
            "None" | "undefined" | "nil" => Hint::new(message, help("null")),
            "NaN" => Hint::guess(message, help(".nan")),
            "Infinity" => Hint::guess(message, help(".inf")),
            "-Infinity" => Hint::guess(message, help("-.inf")),
            _ if bare != text => Hint::new(format!("{message}, up to its last character"), help(&shown(bare))),
            _ if self.operator == "ids" && text.contains(", ") => names::several(text)?,
            _ if digits && text.contains(['_', ',']) => Hint::guess(message, help(&text.replace(['_', ','], ""))),
            _ if self.is_range() && text.contains(['*', '(']) => {
                Hint::new(format!("{message}, and is not evaluated"), "write its result, or compare in a `script`")
            }
            _ => return None,
        })
    }

    /// A code, a version or a telephone number whose spelling is lost when it is read as a number.
    fn number(&self, written: &str) -> Option<Hint> {
        let (form, name) = (shape(written), self.path.to_lowercase());
        let is_code = written.starts_with('+') || (written.starts_with('0') && form.starts_with("99"));
        let is_too_long = matches!(self.value, Bson::Double(_)) && form.bytes().all(|byte| byte == b'9');
        let zero_matters = match written.trim_end_matches('0').ends_with('.') {
            true => name.contains("version"),
            false => !AMOUNTS.iter().any(|amount| name.contains(amount)),
        };
        let loses_zero = form.contains(".9") && written.ends_with('0') && zero_matters;
        // Warn only in YAML. JSON and mongosh always quote text, so there these forms are meant as numbers.
        let changed_by_yaml = self.source.is_some()
            && (loses_zero || form.contains("9e9") || form.contains("9E9") || written.starts_with("0x"));
        let number = self.value.to_string();
        (!self.is_range() && (is_code || is_too_long || changed_by_yaml)).then(|| {
            let help = format!("write `{}` for the text, or `{number:.30}` for the number", quoted(written));
            Hint::guess(format!("`{written}` is read as the number {number:.30}"), help)
        })
    }
}

/// The hint for a string such as `"false"`, since `$exists` treats any string as true.
pub fn of_exists(operand: &Node) -> Option<Hint> {
    let text = operand.text()?;
    let word = text.trim_matches(|c: char| is_blank(c) || !c.is_ascii_alphanumeric()).to_lowercase();
    let is_typed =
        operand.is_plain() && (operand.is_null() || word == text.to_lowercase() && matches!(&*word, "false" | "0"));
    let says_no = ["false", "0", "no", "n", "off", "none", "null", "undefined"].contains(&&*word);
    let message = format!("`{}` is read as text, and for `$exists` any text is true", shown(text));
    (says_no && !is_typed).then(|| Hint::new(message, "write `$exists: false`"))
}

pub fn is_object_id(text: &str) -> bool {
    text.len() == 24 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A date in a form other than ISO 8601's.
fn resembles_date(text: &str) -> bool {
    let form = shape(text).replace(['/', '.'], "-");
    let numeric = form.starts_with('9') && form.matches('-').count() >= 2;
    form.contains("9999") && (numeric || shape(text) == "9999-99" || MONTHS.iter().any(|month| text.contains(month)))
}

/// The whole call or regular expression, where YAML has ended its scalar at a comma or a ` #` inside it. `source` is
/// the file from the scalar on.
pub fn uncut<'s>(node: &Node, source: &'s str) -> Option<&'s str> {
    let text = node.text().filter(|text| node.is_plain() && source.starts_with(text))?;
    let whole = match text.split_once('(') {
        // `{a: /x, b: /}` is two paths.
        _ if text.starts_with('/') => {
            Some(Literal::leading(source, node)?.written).filter(|all| !all.contains(": ") && !all.contains(", /"))?
        }
        Some((name, _)) if shell::is_constructor(name.trim_start_matches("new ")) => {
            source.lines().next()?.split_inclusive(')').next()?
        }
        _ => return None,
    };
    Some(whole).filter(|whole| whole.len() > text.len())
}

/// How to write a value so that it has the type `kind`. `text` is `written` with its variables resolved.
pub fn spelling_as(kind: Kind, written: &str, text: &str) -> Option<String> {
    let is_variable = written != text;
    let wrapped = |wrapper: &str, text: &str| format!("{{{wrapper}: {}}}", quoted(text));
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    Some(match kind {
        Kind::String => quoted(written),
        Kind::ObjectId => wrapped("$oid", if is_object_id(text) { written } else { "24 hex digits" }),
        Kind::DateTime if is_variable => wrapped("$date", written),
        Kind::DateTime => {
            // Ten digits are seconds, and thirteen are milliseconds.
            let scale = [(10, 1000), (13, 1)].into_iter().find(|(digits, _)| *digits == text.len());
            let epoch = || jiff::Timestamp::from_millisecond(text.parse::<i64>().ok()? * scale?.1).ok();
            let time = shell::instant(text).or_else(epoch);
            wrapped("$date", &time.map_or_else(|| "YYYY-MM-DDT00:00:00Z".to_owned(), |time| time.to_string()))
        }
        Kind::Binary if text.len() == 36 => wrapped("$uuid", written),
        Kind::Decimal128 if is_number => wrapped("$numberDecimal", written),
        Kind::Int32 | Kind::Int64 | Kind::Double if is_number && is_variable => wrapped("$numberDouble", written),
        Kind::Int32 | Kind::Int64 | Kind::Double if is_number => written.to_owned(),
        Kind::Boolean if !is_variable => ["true", "yes", "on", "y", "1"].contains(&&*text.to_lowercase()).to_string(),
        _ => return None,
    })
}
