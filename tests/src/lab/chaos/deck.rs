//! Which faults happen, and which happen together. Every deck holds each kind.

use opgate_tests::STAGES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// An owner is killed with nothing else wrong, and stays dead until delivery has caught up.
    TimedKill(&'static str),
    Kill(&'static str),
    /// For longer than a lease.
    Freeze(&'static str),
    /// SIGTERM, as in a rolling restart.
    Stop(&'static str),
    KillControl,
    KillNats,
    FreezeNats,
    /// Every node at once, for longer than a lease.
    HangNats,
    StepDown,
    KillMember,
    /// The primary dies holding a write that no other member has.
    Rollback,
    WebhookDown,
    WebhookFailing,
    /// Kafka loses a broker and changes its leaders, and the `nats` sink's server hangs.
    StreamsFailing,
    IndexBlocked,
    KillSearch,
    Apply,
}

/// Work that a round starts, and that its faults then interrupt.
#[derive(Clone, Copy, Debug)]
pub enum Job {
    Backfill,
    Reindex,
    Relate,
}

#[derive(Default)]
pub struct Round {
    pub faults: Vec<Fault>,
    pub job: Option<Job>,
}

impl Fault {
    pub fn kind(self) -> &'static str {
        match self {
            Self::TimedKill(_) | Self::Kill(_) | Self::KillControl => "killed services",
            Self::Freeze(_) => "frozen services",
            Self::Stop(_) => "clean restarts",
            Self::KillNats | Self::FreezeNats | Self::HangNats => "NATS faults",
            Self::StepDown | Self::KillMember | Self::Rollback => "MongoDB faults",
            Self::WebhookDown | Self::WebhookFailing | Self::StreamsFailing | Self::IndexBlocked | Self::KillSearch => {
                "sink outages"
            }
            Self::Apply => "config changes",
        }
    }

    /// A round hits each once at most, so that a majority of every replicated part survives.
    fn target(self, one_process: bool) -> &'static str {
        match self {
            Self::TimedKill(_) | Self::Kill(_) | Self::Freeze(_) | Self::Stop(_) if one_process => "opgate",
            Self::TimedKill(stage) | Self::Kill(stage) | Self::Freeze(stage) | Self::Stop(stage) => stage,
            Self::KillControl | Self::Apply => "control",
            Self::KillNats | Self::FreezeNats | Self::HangNats => "nats",
            Self::StepDown | Self::KillMember | Self::Rollback => "mongo",
            Self::WebhookDown | Self::WebhookFailing => "webhook",
            Self::StreamsFailing => "streams",
            Self::IndexBlocked | Self::KillSearch => "search",
        }
    }
}

pub struct Deck {
    /// The most faults in one round.
    together: usize,
    /// How many killed owners get a round to themselves, in which the takeover is timed.
    timed: usize,
    /// The search server is slow to start.
    kills_search: bool,
}

impl Deck {
    pub const FULL: Self = Self { together: 4, timed: 4, kills_search: true };
    pub const SHORT: Self = Self { together: 6, timed: 1, kills_search: false };
    pub const DENSE: Self = Self { together: 12, timed: 0, kills_search: false };
}

pub fn deal(random: &mut fastrand::Rng, deck: &Deck, one_process: bool) -> Vec<Round> {
    use Fault::*;
    // The ledger sees the deliveries of the first four stages as they happen.
    let mut timed = STAGES[..4].to_vec();
    random.shuffle(&mut timed);
    let untimed = [&timed.split_off(deck.timed), &STAGES[4..]].concat();
    let mut faults = vec![KillControl, KillNats, FreezeNats, HangNats, StepDown, KillMember, Rollback];
    faults.extend([
        WebhookDown,
        WebhookFailing,
        StreamsFailing,
        IndexBlocked,
        Apply,
        Apply,
        Stop(STAGES[random.usize(..STAGES.len())]),
    ]);
    faults
        .extend(untimed.into_iter().map(Kill).chain(STAGES.map(Freeze)).chain(deck.kills_search.then_some(KillSearch)));
    random.shuffle(&mut faults);

    let mut rounds = Vec::<Round>::new();
    for fault in faults {
        let fits = |round: &&mut Round| {
            round.faults.len() < deck.together
                && round.faults.iter().all(|other| other.target(one_process) != fault.target(one_process))
        };
        match rounds.iter_mut().find(fits) {
            Some(round) => round.faults.push(fault),
            None => rounds.push(Round { faults: vec![fault], job: None }),
        }
    }
    for (round, job) in rounds.iter_mut().zip([Job::Backfill, Job::Reindex, Job::Relate]) {
        round.job = Some(job);
    }
    rounds.extend(timed.into_iter().map(|stage| Round { faults: vec![TimedKill(stage)], job: None }));
    random.shuffle(&mut rounds);
    rounds
}
