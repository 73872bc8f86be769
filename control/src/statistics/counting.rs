//! Finds the `stats` sink that a request names, and reads its counts.

use opgate_config::{Plan, Route, SinkKind, Stats};
use opgate_mongo::statistics::{Answer, Question, Store};
use tonic::Status;

pub const MAX_ROWS: usize = 100_000;

/// A `stats` sink of the config.
#[derive(Clone, Copy)]
pub struct Counting<'p> {
    plan: &'p Plan,
    pub route: &'p Route,
    pub name: &'p str,
    id: &'p str,
    pub options: &'p Stats,
}

impl<'p> Counting<'p> {
    pub fn all(plan: &'p Plan) -> impl Iterator<Item = Self> {
        plan.routes.iter().flat_map(move |route| {
            route.sinks.iter().filter_map(move |sink| match &sink.kind {
                SinkKind::Stats(options) => Some(Self { plan, route, name: &sink.name, id: &sink.id, options }),
                _ => None,
            })
        })
    }

    /// `name` is `route`, `route/sink`, or empty for the only one.
    pub fn named(plan: &'p Plan, name: &str) -> Result<Self, Status> {
        let fits = |sink: &Self| name.is_empty() || name == sink.route.name || name == sink.path();
        let choices = Self::all(plan).map(Self::path).collect::<Vec<_>>().join(", ");
        match Self::all(plan).filter(fits).collect::<Vec<_>>()[..] {
            [sink] => Ok(sink),
            [] if choices.is_empty() => Err(Status::not_found("the config has no `stats` sink; add one to a route")),
            [] => Err(Status::not_found(format!("`{name:.100}` has no `stats` sink; set `route` to one of {choices}"))),
            _ => Err(Status::invalid_argument(format!(
                "there are several `stats` sinks; set `route` to one of {choices}"
            ))),
        }
    }

    fn path(self) -> String {
        format!("{}/{}", self.route.name, self.name)
    }

    pub fn dimensions(self) -> impl Iterator<Item = &'p str> {
        self.options.dimensions.iter().map(|(name, _)| name.as_str())
    }

    pub fn sums(self) -> impl Iterator<Item = &'p str> {
        self.options.sums.iter().map(|(name, _)| name.as_str())
    }

    /// In milliseconds, ascending.
    pub fn sizes(self) -> impl Iterator<Item = i64> {
        self.options.sizes.iter().map(|size| size.as_millis().try_into().unwrap_or(i64::MAX))
    }

    pub async fn answer(self, question: &Question) -> Result<Answer, Status> {
        let failed = |error: opgate_mongo::Error| {
            Status::unavailable(format!("the state database: {}; {}", error.cause, error.fix))
        };
        let store = Store::open(self.plan, self.route, self.id, self.options).await.map_err(failed)?;
        if let Some(answer) = store.query(question).await.map_err(failed)? {
            return Ok(answer);
        }
        let mut fix = "narrow the range, filter it, or group by fewer dimensions".to_owned();
        // Try each larger size, so that the error suggests one that is known to work.
        for size in self.sizes().filter(|size| *size > question.size) {
            if store.query(&Question { size, ..question.clone() }).await.map_err(failed)?.is_some() {
                fix = format!("use the size `{}`, or narrow the range", size_name(size));
                break;
            }
        }
        let size = size_name(question.size);
        Err(Status::invalid_argument(format!("at the size `{size}` the answer has more than {MAX_ROWS} rows; {fix}")))
    }
}

/// In the largest unit that divides it.
pub fn size_name(millis: i64) -> String {
    let units = [(86_400_000, 'd'), (3_600_000, 'h'), (60_000, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| millis % length == 0).unwrap_or((1000, 's'));
    format!("{}{unit}", millis / length)
}
