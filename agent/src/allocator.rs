//! The memory allocator. On Linux it is mimalloc, because glibc's takes a quarter of the time of
//! an import, and musl's takes more.

#[cfg(all(target_os = "linux", not(fuzzing)))]
pub use self::linux::*;
#[cfg(not(all(target_os = "linux", not(fuzzing))))]
pub use self::system::*;

#[cfg(all(target_os = "linux", not(fuzzing)))]
mod linux {
    use std::sync::atomic::{AtomicBool, Ordering};

    use nix::sys::prctl;

    /// How long freed memory is kept for reuse. The default, a second, doubles a collector's size.
    const PURGE_DELAY_MS: std::ffi::c_long = 10;

    #[global_allocator]
    static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
    static HAS_DISABLED_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

    /// Call this first.
    pub fn configure() {
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
        // The heap is sparse, so huge pages would make much of it resident for nothing.
        // If a variable tells it to, mimalloc has disabled them already.
        let is_our_doing = !mimalloc::option_is_enabled(mimalloc::sys::mi_option_allow_thp);
        let were_enabled = is_our_doing || prctl::get_thp_disable() == Ok(false);
        // As long as mimalloc expects huge pages, it gives memory back only in pieces of 2 MiB.
        // This must follow the reading of the same option above.
        mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 0);
        if were_enabled && prctl::set_thp_disable(true).is_ok() {
            HAS_DISABLED_HUGE_PAGES.store(true, Ordering::Relaxed);
        }
    }

    /// A child inherits the setting for huge pages, so call this before it runs the user's command.
    /// It is async-signal-safe.
    pub fn restore_huge_pages() {
        if HAS_DISABLED_HUGE_PAGES.load(Ordering::Relaxed) {
            let _ = prctl::set_thp_disable(false);
        }
    }

    /// Gives freed memory back to the system. An idle process would otherwise keep it.
    pub fn trim() {
        mimalloc::collect(true);
    }
}

#[cfg(not(all(target_os = "linux", not(fuzzing))))]
mod system {
    pub fn configure() {}

    pub fn restore_huge_pages() {}

    pub fn trim() {}
}
