//! A checked script, and running it from async code.

use std::{sync::Arc, thread};

use opgate_event::{Doc, Payload};
use tokio::runtime::{self, Handle, RuntimeFlavor};

use crate::{
    call::Call,
    error::{CompileError, ScriptError},
    finder::Finder,
    limits::Limits,
    pool::{self, Code},
    share::Share,
    wire::{self, Answer, Source, Wanted},
};

/// A turn gets calls up to this size. Those that it has no time for are sent again.
const TURN_BYTES: usize = 1 << 20;

/// JavaScript that is known to yield a function. Clones share their engines.
#[derive(Clone, Debug)]
pub struct Script {
    code: Arc<Code>,
    share: Arc<Share>,
}

impl Script {
    /// Parses the source and runs its top level within the limits. It cannot reach MongoDB meanwhile.
    pub fn compile(source: &str, limits: Limits) -> Result<Self, CompileError> {
        let source = Source::new(source.trim_start_matches('\u{feff}').to_owned(), limits);
        // A copy, so that the worker does not count as one that this script uses.
        check(&Code::new(source.clone()))?;
        Ok(Self { code: Code::new(source), share: Arc::default() })
    }

    pub fn source(&self) -> &str {
        &self.code.source.text
    }

    pub fn limits(&self) -> Limits {
        self.code.source.limits()
    }

    /// Whether each call returns something truthy. Without a finder, the find helpers throw.
    pub async fn test(&self, calls: Vec<Call>, finder: Option<&Arc<dyn Finder>>) -> Vec<Result<bool, ScriptError>> {
        self.run(&calls, Wanted::Truth, finder).await.into_iter().map(|answer| Ok(answer?.truth)).collect()
    }

    /// What each call returns. Without a finder, the find helpers throw.
    pub async fn evaluate(
        &self,
        calls: Vec<Call>,
        finder: Option<&Arc<dyn Finder>>,
    ) -> Vec<Result<Payload, ScriptError>> {
        self.run(&calls, Wanted::Value, finder).await.into_iter().map(payload).collect()
    }

    /// As [`Self::evaluate`], for a result that MongoDB will run. An undefined value stays, as BSON's `undefined`. A
    /// document, a regular expression or a string with a leading `$` that was read from BSON is wrapped in a document
    /// whose only key is [`DATA`](crate::DATA).
    pub async fn evaluate_query(
        &self,
        calls: Vec<Call>,
        finder: Option<&Arc<dyn Finder>>,
    ) -> Vec<Result<Payload, ScriptError>> {
        self.run(&calls, Wanted::Query, finder).await.into_iter().map(payload).collect()
    }

    /// When a worker dies, its calls are tried one at a time. A call fails only if it kills two workers by itself.
    async fn run(
        &self,
        calls: &[Call],
        wanted: Wanted,
        finder: Option<&Arc<dyn Finder>>,
    ) -> Vec<Result<Answer, ScriptError>> {
        let mut answers = Vec::with_capacity(calls.len());
        let (mut singly_before, mut has_crashed) = (0, None);
        while answers.len() < calls.len() {
            let next = answers.len();
            let count = if next < singly_before { 1 } else { fitting(&calls[next..]) };
            let turn = calls[next..next + count].iter().map(|call| call.0.clone()).collect();
            let (code, finder) = (self.code.clone(), finder.cloned());
            match self.share.take_turn(async move { pool::run(&code, wanted, turn, finder.as_ref()).await }).await {
                Ok(new) => answers.extend(new.into_iter().map(result)),
                Err(ScriptError::Crashed(how)) if has_crashed != Some(next) => {
                    tracing::warn!("a script's process ended unexpectedly ({how}), so its calls are repeated");
                    (singly_before, has_crashed) = (singly_before.max(next + count), (count == 1).then_some(next));
                }
                Err(error) => answers.push(Err(error)),
            }
            // Each later call would only meet the same outage.
            if let Some(Err(error)) = answers.last()
                && error.is_outage()
            {
                let error = error.clone();
                answers.resize_with(calls.len(), || Err(error.clone()));
            }
        }
        answers
    }
}

impl PartialEq for Script {
    fn eq(&self, other: &Self) -> bool {
        self.code.source == other.code.source
    }
}

impl Eq for Script {}

/// How many of the calls go in one turn: at least one.
fn fitting(calls: &[Call]) -> usize {
    let mut bytes = 0;
    let has_room = |call: &&Call| {
        bytes += call.0.subject.len() + call.0.changes.len();
        bytes <= TURN_BYTES
    };
    calls.iter().take_while(has_room).count().max(1)
}

fn result(answer: Answer) -> Result<Answer, ScriptError> {
    wire::unpack_error(answer.error.as_deref()).map_err(|_| garbled())?.map_or(Ok(answer), Err)
}

fn payload(answer: Result<Answer, ScriptError>) -> Result<Payload, ScriptError> {
    Doc::new(answer?.value).map(Payload).map_err(|_| garbled())
}

fn garbled() -> ScriptError {
    ScriptError::Crashed("its answer cannot be read".to_owned())
}

/// Blocks until a worker has loaded the script. The caller may or may not be in a runtime, so this uses its own.
fn check(code: &Arc<Code>) -> Result<(), ScriptError> {
    let load = || {
        let runtime = runtime::Builder::new_current_thread().enable_io().build();
        let runtime = runtime.map_err(|error| ScriptError::NoWorker(error.to_string()))?;
        let answers = runtime.block_on(pool::run(code, Wanted::Check, Vec::new(), None))?;
        answers.into_iter().try_for_each(|answer| result(answer).map(drop))
    };
    let wait = || thread::scope(|scope| scope.spawn(load).join().expect("a script's check panicked"));
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(wait),
        _ => wait(),
    }
}
