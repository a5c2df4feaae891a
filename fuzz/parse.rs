//! One target for every parser, since each would take minutes to link. `PARSER` names which.

#![no_main]

static PARSER: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("PARSER").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sandtrail::fuzz::parse(&PARSER, bytes));
