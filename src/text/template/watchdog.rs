//! Ends the program when a template exceeds a limit that the engine's step count cannot enforce.
//!
//! A list that is repeatedly nested in itself takes few steps to build and forever to print, and a
//! deep one overflows the stack. Neither can be interrupted. Templates run before training starts, so
//! no work is lost.

use std::cell::Cell;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::time::Duration;

use crate::panics::lock;

const TICK: Duration = Duration::from_millis(100);
const BAD_INPUT_STATUS: i32 = 2;

struct Renderer {
    clock: libc::clockid_t,
    task: Mutex<Option<RenderJob>>,
}

struct RenderJob {
    subject: &'static str,
    /// The thread's processor time when it began.
    start: Duration,
    limit: Duration,
}

static RENDERERS: Mutex<Vec<Weak<Renderer>>> = Mutex::new(Vec::new());
/// Rust's own handler of a fault, which reports an overflow of the stack as a crash.
static ON_FAULT: OnceLock<libc::sigaction> = OnceLock::new();

thread_local! {
    static OWN: Arc<Renderer> = register_thread();
    /// The name of the template that this thread is rendering, for the signal handlers.
    static SUBJECT: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Runs `work` within `limit` of CPU time. `subject` names the template in error messages.
pub fn within<T>(subject: &'static str, limit: Duration, work: impl FnOnce() -> T) -> T {
    OWN.with(|own| {
        *lock(&own.task) = Some(RenderJob { subject, start: own.time(), limit });
        SUBJECT.set(Some(subject));
        let _rendering = Rendering(own);
        work()
    })
}

struct Rendering<'a>(&'a Renderer);

impl Drop for Rendering<'_> {
    fn drop(&mut self) {
        SUBJECT.set(None);
        *lock(&self.0.task) = None;
    }
}

impl Renderer {
    /// 0 once the thread has ended.
    fn time(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a live value, and a clock that is gone is only an error.
        unsafe { libc::clock_gettime(self.clock, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

fn register_thread() -> Arc<Renderer> {
    static START: Once = Once::new();
    START.call_once(|| {
        // Rust aborts when memory runs out.
        let on_abort = || refuse_own("the memory that this process may take");
        // SAFETY: the handlers read a plain thread-local, and call only `write`, `_exit` and
        // `sigaction`. The pointers are to live values, for which zeros are valid.
        unsafe {
            let _ = signal_hook::low_level::register(libc::SIGABRT, on_abort);
            let (mut ours, mut rusts): (libc::sigaction, libc::sigaction) = (zeroed(), zeroed());
            ours.sa_sigaction = on_fault as extern "C" fn(libc::c_int) as usize;
            ours.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut rusts);
            ON_FAULT.get_or_init(|| rusts);
            libc::sigaction(libc::SIGSEGV, &ours, null_mut());
        }
        let _ = std::thread::Builder::new().name("template watchdog".into()).spawn(watch);
    });
    let renderer = Arc::new(Renderer { clock: own_clock(), task: Mutex::default() });
    lock(&RENDERERS).push(Arc::downgrade(&renderer));
    renderer
}

extern "C" fn on_fault(signal: libc::c_int) {
    refuse_own("depth, which is what a thread's stack holds (2 MB or more)");
    // The fault is not a template's. The instruction will fault again and reach Rust's handler.
    if let Some(rusts) = ON_FAULT.get() {
        // SAFETY: the pointer is to a static.
        unsafe { libc::sigaction(signal, rusts, null_mut()) };
    }
}

/// A clock of this thread's CPU time that other threads can read.
fn own_clock() -> libc::clockid_t {
    let mut clock = libc::CLOCK_MONOTONIC;
    // SAFETY: the thread is this one, and the pointer is to a live value.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    clock
}

fn watch() {
    loop {
        std::thread::sleep(TICK);
        let mut renderers = lock(&RENDERERS);
        renderers.retain(|renderer| renderer.strong_count() > 0);
        for renderer in renderers.iter().filter_map(Weak::upgrade) {
            if let Some(RenderJob { subject, start, limit }) = *lock(&renderer.task)
                && renderer.time() > start + limit
            {
                refuse(subject, &format!("{:.1} s of processor time", limit.as_secs_f32()));
            }
        }
    }
}

/// Returns if this thread runs no template.
fn refuse_own(limit: &str) {
    if let Some(subject) = SUBJECT.get() {
        refuse(subject, limit);
    }
}

fn refuse(subject: &str, limit: &str) -> ! {
    // Several threads may get here at once, and only one may print.
    static SPEAKS: AtomicBool = AtomicBool::new(false);
    while SPEAKS.swap(true, Ordering::Relaxed) {
        std::hint::spin_loop();
    }
    let advice = "; look in it for a list that keeps growing, or an endless expression\n";
    for part in ["error: ", subject, " passes the limit of ", limit, advice] {
        // SAFETY: the pointer and length are those of a string.
        unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
    }
    signal_hook::low_level::exit(BAD_INPUT_STATUS)
}
