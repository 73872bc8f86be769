//! The `stats` sink's options. `publisher-stats` runs it.

use jiff::tz::TimeZone;

use crate::component::*;

const MAX_DIMENSIONS: usize = 6;
const MAX_SUMS: usize = 8;

pub(super) static KEYS: Section = Section {
    name: "stats",
    about: "Counts and sums in time buckets.",
    keys: &[
        NAME,
        choice("count", &["events", "documents"], "Each insert, update and replace; or each document where it now is."),
        optional("time", Text, "A field with a date or epoch milliseconds. By default the event's time."),
        optional("dimensions", Named(&Text), "Up to six fields to group by, each under a name."),
        optional("sum", Named(&Text), "Up to eight numeric fields to add up, each under a name."),
        preset("sizes", OneOrList(&Shape::Duration), "[5m, 10m, 30m, 1h, 1d]", "Bucket sizes, in whole seconds."),
        preset("timezone", Text, "UTC", "Where buckets of whole days begin, such as `Europe/Berlin`."),
        optional("keep_for", Shape::Duration, "How long a bucket is kept after its end. By default for ever."),
        optional("keep", TEXTS, "Fields to store for each document."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Stats {
    pub count: Count,
    /// A dotted path in the document. None means the event's time.
    pub time: Option<String>,
    /// Name and dotted path, in the config's order. At most six.
    pub dimensions: Vec<(String, String)>,
    /// Name and dotted path, in the config's order.
    pub sums: Vec<(String, String)>,
    pub zone: TimeZone,
    pub keep_for: Option<Duration>,
    /// Whole seconds, ascending, distinct; at least one.
    pub sizes: Vec<Duration>,
    /// Dotted paths.
    pub keep: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Events,
    Documents,
}

impl SinkType for Stats {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let count = fields.choice("count", &[Count::Events, Count::Documents]);
        let time = fields.optional("time", Field::path);
        let dimensions = fields.optional("dimensions", |field| {
            let dimensions = all(field.entries()?.iter().map(|(name, path)| name.name().zip(path.path())))?;
            if dimensions.len() > MAX_DIMENSIONS {
                return field.fail("a `stats` sink has at most six dimensions", "move some to a second sink");
            }
            Some(dimensions)
        });
        let sums = fields.optional("sum", |field| {
            if field.node.text().is_some() && !field.node.is_null() {
                return field.fail("`sum` must be a mapping", "give each sum a name, as in `sum: {revenue: total}`");
            }
            let sums = all(field.entries()?.iter().map(|(name, path)| name.name().zip(path.path())))?;
            if sums.len() > MAX_SUMS {
                return field.fail("a `stats` sink has at most eight sums", "move some to a second sink");
            }
            Some(sums)
        });
        let zone = fields.read("timezone", Field::time_zone);
        let keep_for = fields.optional("keep_for", |field| {
            field.parsed("a valid duration", "write a number and its unit, such as `90d` or `2y`, from 1s to 1000y", |text| {
                humantime::parse_duration(text).ok().filter(|time| (1..=1000 * 366 * 24 * 3600).contains(&time.as_secs()))
            })
        });
        let sizes = fields.several("sizes", |size| match size.duration()? {
            whole if whole.subsec_nanos() == 0 => Some(whole),
            _ => size.invalid("a valid bucket size", "write whole seconds or more, such as `10s` or `5m`"),
        });
        let keep = fields.several("keep", Field::path);
        let mut sizes: Vec<Duration> = sizes?;
        sizes.sort();
        sizes.dedup();
        if let Some((kept, largest)) = keep_for.flatten().zip(sizes.last().copied()).filter(|(kept, largest)| kept < largest) {
            let [kept, largest] = [kept, largest].map(humantime::format_duration);
            return fields.get("keep_for")?.fail(
                format!("`keep_for` is {kept}, which is shorter than the largest bucket, {largest}"),
                "`m` means minutes: for six months, write `6months` or `180d`. Or choose smaller `sizes`",
            );
        }
        Some(Stats { count: count?, time: time?, dimensions: dimensions?.unwrap_or_default(), sums: sums?.unwrap_or_default(), zone: zone?, keep_for: keep_for?, sizes, keep: keep? })
    }

    fn needs(&self) -> Needs {
        let mirror = (self.count == Count::Documents).then_some("count: events");
        Needs { publisher: Publisher::Stats, mirror, scan_markers: true, total_order: true, state: true, ..Needs::default() }
    }

    fn path_keys(&self) -> &'static [&'static str] {
        &["time", "sum", "dimensions"]
    }

    fn loss_without_documents(&self, skipped: Option<&Step>, is_fetched: bool) -> Option<String> {
        let reads_fields = self.time.is_some() || !self.dimensions.is_empty();
        Some(match (self.count, skipped) {
            (_, Some(step)) if is_fetched => format!("an update is counted without passing the `{}` step", step.name()),
            _ if is_fetched => return None,
            (Count::Documents, Some(step)) => {
                format!(
                    "an update cannot pass the `{}` step, and leaves its document where it was counted",
                    step.name()
                )
            }
            (Count::Events, _) if !self.sums.is_empty() => "an update has nothing to sum, and is a dead letter".to_owned(),
            (Count::Events, _) if reads_fields => {
                "an update counts at its own time, with every dimension null".to_owned()
            }
            _ if !self.keep.is_empty() => "an update leaves the fields of `keep` as they were".to_owned(),
            _ => return None,
        })
    }
}
