//! Enforces one engine's limits on memory and CPU time.

use std::{
    cell::Cell,
    ptr,
    rc::Rc,
    time::{Duration, Instant},
};

use rquickjs::allocator::{Allocator, RustAllocator};

use crate::{error::ScriptError, limits::Limits, system::thread_cpu_time};

/// Reading the CPU clock is a system call, so calls that follow each other this closely share one reading.
const CLOCK_SLACK: Duration = Duration::from_millis(1);
/// An allocation this large also checks the time. QuickJS checks only every 10,000 steps, too rarely for large copies.
const SLOW_ALLOCATION: usize = 64 << 10;

pub struct Meter {
    pub limits: Limits,
    used: Cell<usize>,
    /// The wall clock and the thread's CPU clock when the call began.
    began: Cell<(Instant, Duration)>,
    /// False while the engine is set up, because QuickJS would not survive a failed allocation then.
    armed: Cell<bool>,
    breach: Cell<Option<Breach>>,
}

#[derive(Clone, Copy)]
enum Breach {
    Time,
    Memory,
}

impl Meter {
    pub fn new(limits: Limits) -> Self {
        let began = Cell::new((Instant::now(), thread_cpu_time()));
        Self { limits, used: Cell::new(0), began, armed: Cell::new(false), breach: Cell::new(None) }
    }

    pub fn begin_call(&self, now: Instant) {
        self.armed.set(true);
        if now.duration_since(self.began.get().0) > CLOCK_SLACK {
            self.began.set((now, thread_cpu_time()));
        }
    }

    pub fn disarm(&self) {
        self.armed.set(false);
    }

    /// The limit that was exceeded, if any. This stays set even if the script catches the exception.
    pub fn breach(&self) -> Option<ScriptError> {
        let (wall, cpu) = self.began.get();
        let allowed = self.limits.timeout.saturating_add(CLOCK_SLACK);
        if self.breach.get().is_none() && wall.elapsed() > allowed && thread_cpu_time().saturating_sub(cpu) > allowed {
            self.breach.set(Some(Breach::Time));
        }
        self.breach.get().map(|breach| match breach {
            Breach::Time => ScriptError::Timeout(self.limits.timeout),
            Breach::Memory => ScriptError::Memory(self.limits.max_memory),
        })
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn room(&self) -> usize {
        self.limits.max_memory.saturating_sub(self.used.get())
    }

    /// Whether this many more bytes may be allocated. If not, the call fails.
    pub fn admits(&self, bytes: usize) -> bool {
        if !self.armed.get() {
            return true;
        }
        if bytes > self.room() {
            self.breach.set(self.breach.get().or(Some(Breach::Memory)));
            return false;
        }
        bytes < SLOW_ALLOCATION || self.breach().is_none()
    }

    pub fn add(&self, bytes: usize) {
        self.used.set(self.used.get() + bytes);
    }

    pub fn release(&self, bytes: usize) {
        self.used.set(self.used.get() - bytes);
    }
}

/// QuickJS's heap, on the process's own allocator.
pub struct Heap(pub Rc<Meter>);

impl Heap {
    fn allocate(&self, bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let block = if self.0.admits(bytes) { allocate() } else { ptr::null_mut() };
        if !block.is_null() {
            // SAFETY: the block has just come from `RustAllocator`.
            self.0.add(unsafe { RustAllocator::usable_size(block) });
        }
        block
    }
}

// SAFETY: every block is made, resized, measured and freed by `RustAllocator`.
unsafe impl Allocator for Heap {
    fn alloc(&mut self, size: usize) -> *mut u8 {
        self.allocate(size, || RustAllocator.alloc(size))
    }

    fn calloc(&mut self, count: usize, size: usize) -> *mut u8 {
        self.allocate(count.saturating_mul(size), || RustAllocator.calloc(count, size))
    }

    unsafe fn dealloc(&mut self, block: *mut u8) {
        // SAFETY: QuickJS passes only blocks that this allocator made.
        unsafe {
            self.0.release(RustAllocator::usable_size(block));
            RustAllocator.dealloc(block);
        }
    }

    unsafe fn realloc(&mut self, block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            return self.alloc(size);
        }
        // SAFETY: QuickJS passes only blocks that this allocator made.
        let before = unsafe { RustAllocator::usable_size(block) };
        // SAFETY: the same block, which is still live.
        let resized = self.allocate(size.saturating_sub(before), || unsafe { RustAllocator.realloc(block, size) });
        if !resized.is_null() {
            self.0.release(before);
        }
        resized
    }

    unsafe fn usable_size(block: *mut u8) -> usize {
        // SAFETY: QuickJS passes only blocks that this allocator made.
        unsafe { RustAllocator::usable_size(block) }
    }
}
