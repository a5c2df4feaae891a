//! Which of the end-to-end tests run in a guest.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// The tests whose outcome depends on the kernel.
const WANTED: [&str; 4] = [
    "kernel::",
    "privilege::three_capabilities_suffice",
    "daemon::discovery::a_sandbox_",
    "daemon::discovery::the_containers_of_a_pod",
];
/// Those among them that need a compiler, git, Python or strace.
const EXCLUDED: [&str; 2] = [
    "kernel::differential::",
    "kernel::compat::a_32_bit_program_gives_the_same_events",
];

/// The names of all the tests that a guest must skip.
pub fn skipped(shell: &Shell, programs: &Path, filter: Option<&str>) -> Result<Vec<String>> {
    let list = cmd!(shell, "{programs}/e2e --list").read()?;
    // A name may be followed by what the test lacks on the host.
    let names = list
        .lines()
        .filter_map(|line| line.strip_suffix(": test")?.split(' ').next());
    let is_among = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let (wanted, others): (Vec<_>, Vec<_>) = names
        .partition(|name| is_among(name, &WANTED) && name.contains(filter.unwrap_or_default()));
    let (left_out, chosen): (Vec<_>, Vec<_>) = wanted
        .into_iter()
        .partition(|name| is_among(name, &EXCLUDED));
    for name in &left_out {
        println!("left out, since it needs programs that the guests lack: {name}");
    }
    ensure!(
        !chosen.is_empty(),
        "no test that runs in the guests has such a name"
    );
    Ok(others
        .into_iter()
        .chain(left_out)
        .map(str::to_owned)
        .collect())
}
