//! A position in a deployment's history. The change stream and oplog readers can both start from it, under any filter.
//!
//! Readers always resume by cluster time and then skip what the position says was read. MongoDB's own resumption by
//! token fails once the filter or the scope has changed.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use opgate_event::{Doc, Value};

use crate::Deployment;

/// The first byte of a resume token, in hex. The cluster time follows it.
const MONGODB_TAG: &[u8] = b"82";
const DOCUMENTDB_TAG: &[u8] = b"01";

/// Everything before a cluster time has been read, and none, some or all of the events that share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    time: u64,
    read: Read,
}

/// Which events of one cluster time were read. Tokens and counts compare, so either reader can resume the other.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Read {
    Nothing,
    /// Those of this second whose wall clock time is before this millisecond of it.
    Millis(u16),
    /// Up to this resume token, in hex. MongoDB's tokens sort in stream order.
    Token(Bytes),
    /// This many operations of the oplog entry or transaction.
    Operations(u64),
    All,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("this is not a cursor that Opgate printed")]
pub struct PositionError;

impl Position {
    /// Just before the events of this cluster time.
    pub fn before(time: u64) -> Self {
        Self { time, read: Read::Nothing }
    }

    /// Just after the events of this cluster time.
    pub fn after(time: u64) -> Self {
        Self { time, read: Read::All }
    }

    /// Just before the changes made at this instant. Cluster times hold only seconds, so the rest goes by wall clock.
    pub fn at_millis(millis: i64) -> Self {
        let time = (millis.div_euclid(1000).clamp(1, u32::MAX.into()) as u64) << 32;
        Self { time, read: Read::Millis(millis.rem_euclid(1000) as u16) }
    }

    /// Whether an event of this cluster time and wall clock time lies before the instant that the position names.
    pub(crate) fn is_past(&self, version: u64, millis: i64) -> bool {
        matches!(self.read, Read::Millis(_)) && version >> 32 == self.time >> 32 && millis < self.millis()
    }

    /// Caps the position at the deployment's current time, since documents are read as of the position.
    pub fn no_later_than(self, deployment: &Deployment) -> Self {
        if self.time > deployment.time { Self::after(deployment.time) } else { self }
    }

    /// Just after the event with this resume token, which begins with a tag and the cluster time.
    pub(crate) fn at_token(token: Bytes) -> Option<Self> {
        let rest = token.strip_prefix(MONGODB_TAG).or_else(|| token.strip_prefix(DOCUMENTDB_TAG))?;
        let time = u64::from_str_radix(str::from_utf8(rest.get(..16)?).ok()?, 16).ok()?;
        Some(Self { time, read: Read::Token(token) })
    }

    /// As [`Self::at_token`], for MongoDB's `{_data: …}`, which lies inside `holder`.
    pub(crate) fn of_token(holder: &Doc, token: Value<'_>) -> Option<Self> {
        Self::at_token(holder.clone().into_bytes().slice_ref(token.get("_data")?.as_raw_str()?))
    }

    pub(crate) fn is_from_documentdb(&self) -> bool {
        matches!(&self.read, Read::Token(token) if token.starts_with(DOCUMENTDB_TAG))
    }

    pub(crate) fn at_operation(time: u64, count: u64) -> Self {
        Self { time, read: Read::Operations(count) }
    }

    /// No event that was read has a higher `version`, and none to come has a lower one.
    pub fn time(&self) -> u64 {
        self.time
    }

    /// Epoch milliseconds, in whole seconds unless it was made from an instant.
    pub fn millis(&self) -> i64 {
        (self.time >> 32) as i64 * 1000 + if let Read::Millis(millis) = self.read { millis.into() } else { 0 }
    }

    /// The first cluster time that may hold an unread event.
    pub(crate) fn start(&self) -> u64 {
        self.time.saturating_add(u64::from(self.read == Read::All))
    }

    /// The last cluster time of which every event is known to have been read.
    pub(crate) fn complete(&self) -> u64 {
        self.start().saturating_sub(1)
    }

    /// Whether moving here from `from` may skip unread changes. Within one second only the wall clock can tell:
    /// `last_change` is the time of the last change read before `from`.
    pub fn may_skip(&self, from: &Self, last_change: Option<i64>) -> bool {
        if self.is_past(from.time, last_change.unwrap_or(0).max(from.millis())) {
            return true;
        }
        self.start() > from.start()
    }

    /// Whether reading up to here is known to have included everything up to `other`.
    pub fn includes(&self, other: &Self) -> bool {
        // A new stream reports its own start, a cluster time that may not have come yet and cannot be read as of.
        if other.read == Read::Nothing {
            return self.start() >= other.time;
        }
        if self.time != other.time {
            return self.time > other.time;
        }
        match (&self.read, &other.read) {
            (Read::All, _) => true,
            // Nothing says how these sort within one cluster time, so the others of that time are read again.
            (Read::Token(mine), Read::Token(theirs)) if self.is_from_documentdb() => mine.eq_ignore_ascii_case(theirs),
            (Read::Token(mine), Read::Token(theirs)) => mine >= theirs,
            _ => self.ordinal().zip(other.ordinal()).is_some_and(|(mine, theirs)| mine >= theirs),
        }
    }

    /// Which operation of its oplog entry or transaction was read last, counted from 1.
    pub(crate) fn ordinal(&self) -> Option<u64> {
        match &self.read {
            Read::Token(token) => operation_index(token).map(|index| index + 1),
            Read::Operations(count) => Some(*count),
            Read::Nothing | Read::Millis(_) | Read::All => None,
        }
    }

    /// The same position, no longer holding the memory of the reply that it came in.
    pub(crate) fn detached(self) -> Self {
        match self.read {
            Read::Token(token) => Self { read: Read::Token(Bytes::copy_from_slice(&token)), ..self },
            _ => self,
        }
    }
}

/// After its cluster time, an event's resume token holds its format (1 or 2), its type (128) and the index of the
/// operation. Each number is a tag that gives its length, and then twice its value. None for any other layout.
fn operation_index(token: &[u8]) -> Option<u64> {
    let rest = token.get(18..)?;
    let rest = rest.strip_prefix(b"2B042C0100").or_else(|| rest.strip_prefix(b"2B022C0100"))?;
    let digits = match rest.get(..2)? {
        b"29" => return Some(0),
        b"2B" => 2,
        b"2C" => 4,
        b"2D" => 6,
        b"2E" => 8,
        _ => return None,
    };
    Some(u64::from_str_radix(str::from_utf8(rest.get(2..2 + digits)?).ok()?, 16).ok()? / 2)
}

/// The form that checkpoints store and users see as a cursor.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.read {
            Read::Nothing => write!(f, "b{:016x}", self.time),
            Read::Millis(millis) => write!(f, "m{:016x}{millis:x}", self.time),
            Read::Token(token) => write!(f, "t{}", String::from_utf8_lossy(token)),
            Read::Operations(count) => write!(f, "o{:016x}{count:x}", self.time),
            Read::All => write!(f, "a{:016x}", self.time),
        }
    }
}

impl FromStr for Position {
    type Err = PositionError;

    fn from_str(text: &str) -> Result<Self, PositionError> {
        let (kind, hex) = text.trim().split_at_checked(1).ok_or(PositionError)?;
        if hex.len() < 16 || !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(PositionError);
        }
        let number = |hex| u64::from_str_radix(hex, 16).map_err(|_| PositionError);
        match kind {
            "b" => number(hex).map(Self::before),
            "t" => Self::at_token(hex.to_ascii_uppercase().into()).ok_or(PositionError),
            "o" => Ok(Self::at_operation(number(&hex[..16])?, number(&hex[16..])?)),
            "m" => Ok(Self { time: number(&hex[..16])?, read: Read::Millis(number(&hex[16..])?.min(999) as u16) }),
            "a" => number(hex).map(Self::after),
            _ => Err(PositionError),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(time: u64, rest: &str) -> Position {
        Position::at_token(format!("82{time:016X}{rest}").into()).unwrap()
    }

    #[test]
    fn a_position_survives_as_text() {
        for position in [
            Position::at_millis(7123),
            Position::before(7),
            Position::after(u64::MAX),
            Position::at_operation(7, 300),
            token(7, "2B"),
        ] {
            assert_eq!(position.to_string().parse(), Ok(position));
        }
        for text in ["", "a", "a12", "é0000000000000007", "o0000000000000007", "t0000000000000007", "x0000000000000007"]
        {
            assert_eq!(text.parse::<Position>(), Err(PositionError), "{text}");
        }
    }

    #[test]
    fn a_move_within_one_second_or_cluster_time_can_skip() {
        let from = token(7 << 32 | 5, "2B");
        assert!(Position::at_millis(8000).may_skip(&from, Some(7400)));
        assert!(Position::at_millis(7500).may_skip(&from, Some(7400)));
        assert!(Position::after(from.time()).may_skip(&from, Some(7400)));
        assert!(!Position::at_millis(7300).may_skip(&from, Some(7400)));
        assert!(!Position::at_millis(6900).may_skip(&from, None));
    }

    #[test]
    fn a_token_and_a_count_of_operations_are_comparable() {
        for (index, count) in [("29", 1), ("2BC6", 100), ("2C03E6", 500), ("2D030D3E", 100_000)] {
            let (token, operations) = (token(7, &format!("2B042C0100{index}6E5A")), |n| Position::at_operation(7, n));
            assert!(token.includes(&operations(count)) && !token.includes(&operations(count + 1)));
            assert!(operations(count).includes(&token) && !operations(count - 1).includes(&token));
        }
    }

    #[test]
    fn a_documentdb_token_includes_only_itself_and_earlier_times() {
        let token = |text: &'static str| Position::at_token(text.into()).unwrap();
        let own = token("015daf94f600000002010000000200009025");
        assert_eq!(own.time(), 1_571_788_022 << 32 | 2);
        assert!(own.to_string().parse::<Position>().unwrap().includes(&own));
        assert!(own.includes(&token("015daf94f600000001010000000900009025")));
        assert!(!own.includes(&token("015daf94f600000002010000000100009025")));
    }

    #[test]
    fn only_what_is_known_to_be_read_is_passed_over() {
        assert!(token(7, "2B").includes(&token(7, "2B")) && !token(7, "2B").includes(&token(7, "2C")));
        assert!(Position::before(8).includes(&token(7, "2B")) && !Position::before(7).includes(&token(7, "2B")));
        assert!(Position::after(7).includes(&Position::at_operation(7, 9)));
        assert!(Position::after(7).includes(&Position::before(8)) && !token(7, "2B").includes(&Position::before(8)));
        assert!(!token(7, "2B").includes(&Position::at_operation(7, 1)));
        assert!(!Position::at_operation(7, 9).includes(&token(7, "2B")));
    }
}
