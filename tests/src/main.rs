//! End-to-end tests: each does the real thing under the real binary, then looks for it in the
//! trail.
//!
//! `cargo xtask test` builds this and runs it as root. The whole suite lives in network and mount
//! namespaces of its own, and each test in a cgroup of its own, so nothing else on the machine is
//! watched or reached.

#[macro_use]
mod harness;

mod agents;
mod attribution;
mod benchmark;
mod bridge;
mod causes;
mod changes;
mod daemon;
mod degraded;
mod destinations;
mod export;
mod extended;
mod faults;
mod findings;
mod install;
mod kept_shell;
mod kernel;
mod logs;
mod mcp;
mod otlp;
mod policy;
mod privilege;
mod profiles;
mod proxy;
mod readers;
mod recipes;
mod run;
mod secrets;
mod siem;
mod terminal;
mod turns;
mod viewers;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    harness::action::run_if_requested();
    harness::isolate();
    if std::env::args().nth(1).as_deref() == Some("benchmark") {
        benchmark::run(&std::env::args().nth(2).unwrap_or_default());
        return ExitCode::SUCCESS;
    }
    let tests = [
        kernel::tests(),
        run::tests(),
        terminal::tests(),
        privilege::tests(),
        degraded::tests(),
        mcp::tests(),
        readers::tests(),
        faults::tests(),
        secrets::tests(),
        findings::tests(),
        export::tests(),
        otlp::tests(),
        siem::tests(),
        daemon::tests(),
        logs::tests(),
        proxy::tests(),
        bridge::tests(),
        causes::tests(),
        changes::tests(),
        destinations::tests(),
        kept_shell::tests(),
        turns::tests(),
        profiles::tests(),
        attribution::tests(),
        agents::tests(),
        agents::everyday::tests(),
        destinations::sandboxes::tests(),
        changes::agents::tests(),
        policy::tests(),
        policy::sandboxes::tests(),
        extended::tests(),
        viewers::tests(),
        recipes::tests(),
        install::tests(),
    ];
    libtest_mimic::run(
        &Arguments::from_args(),
        tests.into_iter().flatten().collect(),
    )
    .exit_code()
}
