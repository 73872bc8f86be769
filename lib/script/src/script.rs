//! A checked script, and running it from async code.

use std::{sync::Arc, time::Duration};

use opgate_event::Payload;

use crate::{
    Call, CompileError, Finder, ScriptError,
    engine::{self, Answer},
    threads,
};

/// JavaScript that is known to yield a function. Clones share their engines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script(pub(crate) Arc<Source>);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub text: String,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// CPU time for one call. Waiting for MongoDB or for a core does not count, so a busy machine fails no script.
    pub timeout: Duration,
    /// Bytes for one engine, the documents that it holds included.
    pub max_memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(1), max_memory: 128 << 20 }
    }
}

impl Script {
    /// Parses the source and runs its top level within the limits, with no I/O.
    pub fn compile(source: &str, limits: Limits) -> Result<Self, CompileError> {
        let source = Source { text: source.trim_start_matches('\u{feff}').to_owned(), limits };
        threads::with_stack(|| engine::check(&source))?;
        Ok(Self(Arc::new(source)))
    }

    pub fn source(&self) -> &str {
        &self.0.text
    }

    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    /// Whether each call returns something truthy. Without a finder, the find helpers throw.
    pub async fn test(&self, calls: Vec<Call>, finder: Option<&Arc<dyn Finder>>) -> Vec<Result<bool, ScriptError>> {
        self.run(calls, finder).await
    }

    /// What each call returns. Without a finder, the find helpers throw.
    pub async fn evaluate(
        &self,
        calls: Vec<Call>,
        finder: Option<&Arc<dyn Finder>>,
    ) -> Vec<Result<Payload, ScriptError>> {
        self.run(calls, finder).await
    }

    async fn run<A: Answer>(&self, calls: Vec<Call>, finder: Option<&Arc<dyn Finder>>) -> Vec<Result<A, ScriptError>> {
        let mut answers = Vec::with_capacity(calls.len());
        let mut calls = calls.into_iter();
        while calls.len() > 0 {
            let (source, finder) = (self.0.clone(), finder.cloned());
            (calls, answers) = threads::run(move |engines, tokio| {
                engines.take_turn(&source, finder.map(|finder| (finder, tokio)), &mut calls, &mut answers);
                (calls, answers)
            })
            .await;
        }
        answers
    }
}
