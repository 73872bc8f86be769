//! A worker's channel to its parent, and the state of the current turn. The engine and the watchdog share both.

use std::{
    io,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use prost::Message;

use crate::{
    channel::WorkerEnd,
    error::ScriptError,
    wire::{self, Answer, Answers, Envelope, Reply},
};

pub struct Parent {
    channel: WorkerEnd,
    /// Also held while writing to the channel.
    turn: Mutex<Progress>,
    /// Rises when a script's code is entered and when it is left, so it is odd while that code runs.
    crossings: AtomicU64,
}

#[derive(Default)]
pub struct Progress {
    /// The script's time limit. None between turns.
    pub timeout: Option<Duration>,
    answers: Vec<Answer>,
}

impl Parent {
    pub fn new(channel: WorkerEnd) -> Self {
        Self { channel, turn: Mutex::default(), crossings: AtomicU64::new(0) }
    }

    pub fn receive<M: Message + Default>(&self) -> io::Result<M> {
        self.channel.receive()
    }

    pub fn send(&self, reply: Reply) -> io::Result<()> {
        let _writing = self.progress();
        self.write(reply)
    }

    pub fn begin_turn(&self, timeout: Duration) {
        self.progress().timeout = Some(timeout);
    }

    /// Runs the script's own code: its top level, or one call.
    pub fn timed<T>(&self, code: impl FnOnce() -> T) -> T {
        self.crossings.fetch_add(1, Ordering::Relaxed);
        let result = code();
        self.crossings.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// A number that differs for each use of [`Self::timed`]. None while the script's code is not running.
    pub fn running(&self) -> Option<u64> {
        Some(self.crossings.load(Ordering::Relaxed)).filter(|crossings| crossings % 2 == 1)
    }

    pub fn answer(&self, answer: Result<Answer, ScriptError>) {
        self.progress().answers.push(answer.unwrap_or_else(|error| failed(&error)));
    }

    pub fn end_turn(&self) -> io::Result<()> {
        let mut progress = self.progress();
        let answers = std::mem::take(&mut *progress).answers;
        self.write(Reply::Answers(Answers { answers, is_last: false }))
    }

    /// Fails the running call, sends the answers so far, and ends the process.
    pub fn exit_with(&self, mut progress: MutexGuard<'_, Progress>, error: &ScriptError) -> ! {
        progress.answers.push(failed(error));
        let answers = std::mem::take(&mut progress.answers);
        let _ = self.write(Reply::Answers(Answers { answers, is_last: true }));
        std::process::exit(0)
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, reply: Reply) -> io::Result<()> {
        self.channel.send(&Envelope { reply: Some(reply) })
    }
}

fn failed(error: &ScriptError) -> Answer {
    Answer { error: wire::pack_error(error), ..Answer::default() }
}
