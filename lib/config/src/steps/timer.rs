//! The `timer` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "timer",
    about: "Sends a document as a `read` event when its time comes, and no change. It must be the first step.",
    keys: &[
        optional("at", Text, "The path of a date in the document."),
        optional("offset", Text, "With `at`: a duration to add, such as `2h`, or to subtract, such as `-1h`."),
        optional("after", Shape::Duration, "In place of `at`: this long after the document's last matching change."),
        choice("overdue", &["skip", "fire"], "With `at`: for an existing document whose time has already passed."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Timer {
    /// The path of the date that the timer counts from. None if it counts from the last change.
    pub at: Option<String>,
    /// `offset` or `after`, in milliseconds.
    pub delay: i64,
    pub fires_overdue: bool,
}

impl StepType for Timer {
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        super::holding::check_is_first(fields, earlier);
        fields.exclusive("at", "after");
        fields.needs("offset", "at");
        fields.needs("overdue", "at");
        if !fields.has("at") && !fields.has("after") {
            return fields.lacks("at", "after");
        }
        let at = fields.optional("at", date_path);
        let offset = fields.optional("offset", offset);
        let after = fields.optional("after", |field| Some(field.duration()?.as_millis() as i64));
        let fires_overdue = fields.choice("overdue", &[false, true]);
        Some(Self { at: at?, delay: offset?.or(after?).unwrap_or(0), fires_overdue: fires_overdue? })
    }

    /// The delay is left out, since stored timers follow it.
    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(vec![self.at.clone().unwrap_or_default(), self.fires_overdue.to_string()])
    }
}

fn date_path(field: &Field) -> Option<String> {
    let path = field.path()?;
    if path.contains('-') && (path.parse::<jiff::Timestamp>().is_ok() || path.parse::<jiff::civil::Date>().is_ok()) {
        let help = "name the field, such as `startsAt`; to run at a set time, use `schedule`";
        return field.fail("`at` is the path of a date in the document, and not a date itself", help);
    }
    if let Some(rest) = path.strip_prefix("document.") {
        field.warn("`at` starts inside the document, so this reads a field named `document`", format!("write `{rest}`"));
    }
    Some(path)
}

fn offset(field: &Field) -> Option<i64> {
    const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
    field.parsed("a valid offset", "write a number and its unit, such as `-1h`, `30m` or `7d`, up to 100 years", |text| {
        let (sign, length) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |rest| (-1, rest));
        let length = humantime::parse_duration(length).ok().filter(|length| *length <= LONGEST)?;
        Some(sign * length.as_millis() as i64)
    })
}
