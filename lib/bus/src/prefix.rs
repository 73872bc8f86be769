//! The names of a deployment's streams, buckets and subjects. A prefix keeps deployments in one account apart.
//!
//! No name of one prefix can be a name of another, or of the deployment without one. Every subject stays under
//! `opgate.`, `$KV.` or `_INBOX.`, which the `nats` sink refuses.

use std::{fmt, str::FromStr, sync::Arc};

/// A stream's name is a directory's name on the server, and must fit beside the longest route and sink names.
const LONGEST: usize = 24;

/// Empty for the deployment without a prefix.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefix(Arc<str>);

impl Prefix {
    pub(crate) fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn subject(&self, rest: &str) -> String {
        if self.is_set() { format!("opgate.prefix.{}.{rest}", self.0) } else { format!("opgate.{rest}") }
    }

    /// The inverse of [`Self::subject`].
    pub(crate) fn strip_subject<'s>(&self, subject: &'s str) -> Option<&'s str> {
        subject.strip_prefix(&self.subject(""))
    }

    pub(crate) fn stream(&self, rest: &str) -> String {
        format!("{}~{rest}", self.base())
    }

    /// The inverse of [`Self::stream`]. None for another deployment's stream.
    pub(crate) fn strip_stream<'s>(&self, stream: &'s str) -> Option<&'s str> {
        stream.strip_prefix(&self.stream(""))
    }

    /// `name` is one word, so it cannot be mistaken for the end of a prefix.
    pub(crate) fn bucket(&self, name: &str) -> String {
        format!("{}-{name}", self.base())
    }

    pub(crate) fn bucket_stream(&self, name: &str) -> String {
        format!("KV_{}", self.bucket(name))
    }

    /// Whose bucket of that name the stream is.
    pub(crate) fn of_bucket_stream(stream: &str, name: &str) -> Option<Self> {
        let middle = stream.strip_prefix("KV_opgate")?.strip_suffix(name)?.strip_suffix('-')?;
        let prefix: Self = middle.strip_prefix('-').unwrap_or(middle).parse().ok()?;
        (prefix.bucket_stream(name) == stream).then_some(prefix)
    }

    /// Where replies are sent.
    pub(crate) fn inbox(&self) -> String {
        if self.is_set() { format!("_INBOX.{}", self.base()) } else { "_INBOX".to_owned() }
    }

    /// How a process is started in this deployment, to follow a verb.
    pub(crate) fn flag(&self) -> String {
        if self.is_set() { format!("with `--nats-prefix {}`", self.0) } else { "without --nats-prefix".to_owned() }
    }

    fn base(&self) -> String {
        if self.is_set() { format!("opgate-{}", self.0) } else { "opgate".to_owned() }
    }
}

impl FromStr for Prefix {
    type Err = String;

    /// Capitals are refused, because a server on macOS or Windows would store `Blue` and `blue` in one directory.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
        if text.len() > LONGEST || !text.bytes().all(is_allowed) {
            return Err(format!("use up to {LONGEST} lower-case letters, digits, `-` and `_`, as in `shop-prod`"));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_set() { write!(f, "the prefix `{}`", self.0) } else { f.write_str("no prefix") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Queue;

    fn prefixes() -> [Prefix; 9] {
        ["", "a", "a-b", "a-state", "state", "dead", "sink", "prefix", "-"].map(|text| text.parse().unwrap())
    }

    #[test]
    fn names_without_a_prefix_are_those_of_the_first_release() {
        let (none, queue) = (Prefix::default(), Queue::parse("sink.orders.rest").unwrap());
        assert_eq!(queue.stream(&none), "opgate~sink~orders~rest");
        assert_eq!(queue.subject(&none), "opgate.sink.orders.rest");
        assert_eq!([none.bucket_stream("state"), none.inbox()], ["KV_opgate-state", "_INBOX"]);
    }

    #[test]
    fn no_deployment_takes_a_name_of_another_for_its_own() {
        let queue = Queue::parse("changes.shop").unwrap();
        for owner in prefixes() {
            assert_eq!(Prefix::of_bucket_stream(&owner.bucket_stream("state"), "state"), Some(owner.clone()));
            assert_eq!(Prefix::of_bucket_stream(&owner.bucket_stream("leases"), "state"), None);
            for reader in prefixes() {
                assert_eq!(Queue::of_stream(&queue.stream(&owner), &reader).is_some(), owner == reader);
                for kind in ["changes.", "steps.", "sink.", "dead.", "work."] {
                    assert_eq!(owner.subject(kind).starts_with(&reader.subject(kind)), owner == reader);
                }
            }
        }
    }

    #[test]
    fn the_nats_sink_refuses_the_subjects_of_every_prefix() {
        for prefix in prefixes() {
            let key = format!("$KV.{}.config", prefix.bucket("state"));
            for subject in [prefix.subject("changes.shop"), key, format!("{}.x", prefix.inbox())] {
                assert!(opgate_config::check_subject(&subject).is_err(), "{subject}");
            }
        }
    }

    #[test]
    fn a_prefix_is_one_plain_token() {
        for text in ["a.b", "a b", "Blue", "a~b", "*", ">", "a/b", "é", &"x".repeat(25)] {
            assert!(text.parse::<Prefix>().is_err(), "{text}");
        }
    }
}
