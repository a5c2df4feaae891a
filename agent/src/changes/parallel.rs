//! Spreads work on files over a few threads.

use std::sync::Mutex;
use std::thread;

/// More than this gains little, since the threads share one file system.
const THREADS_MAX: usize = 8;

/// Calls `work` on each item, and stops at the first error.
pub fn try_for_each<T: Send, E: Send>(
    items: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let helpers = cores.min(THREADS_MAX).min(items.len()).saturating_sub(1);
    let queue = Mutex::new(Some(items));
    let take = || queue.lock().ok()?.as_mut()?.next();
    let run = || {
        let outcome = std::iter::from_fn(take).try_for_each(&work);
        if outcome.is_err()
            && let Ok(mut queue) = queue.lock()
        {
            *queue = None;
        }
        outcome
    };
    thread::scope(|scope| {
        // If no thread can be started, this one does all the work.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, run).ok();
        let helpers: Vec<_> = (0..helpers).filter_map(spawn).collect();
        let own = run();
        let theirs = helpers.into_iter().map(|helper| match helper.join() {
            Ok(outcome) => outcome,
            Err(panic) => std::panic::resume_unwind(panic),
        });
        theirs.fold(own, Result::and)
    })
}
