//! `cargo xtask`: builds, loads, tests and measures sandtrail.

mod agents;
mod apple;
mod demo;
mod dist;
mod fuzz;
mod probes;
mod test;
mod toolchain;
mod tools;
mod vm;
mod workspace;
mod zig;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(
    bin_name = "cargo xtask",
    about = "Builds, loads, tests and measures sandtrail"
)]
enum Task {
    /// Build target/release/sandtrail, and first the probes if their source has changed
    Build,
    /// Rebuild the committed probe object
    Probes {
        /// Change nothing, and fail if a rebuild differs from the committed object
        #[arg(long)]
        check: bool,
    },
    /// Load every probe and report the verifier's answer
    Load,
    /// Record a short scripted MCP session, and show what each call did
    Demo,
    /// Record a command, and show what each of its tool calls did
    Run {
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Check formatting and lints, then run the unit and end-to-end tests
    Test {
        /// Run the slow tests instead: those that need a toolchain or a virtual machine
        #[arg(long)]
        heavy: bool,
        /// Run the ordinary tests, the slow ones, and those of the agents that CI leaves out
        #[arg(long, conflicts_with = "heavy")]
        all: bool,
        /// Run only the end-to-end tests whose names contain this
        filter: Option<String>,
    },
    /// Run the kernel's end-to-end tests on Debian's kernels, in QEMU
    Vm {
        /// Boot only this kernel; can be repeated
        #[arg(long = "kernel", value_name = "KERNEL")]
        kernels: Vec<vm::Kernel>,
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run the daemon under real systemd, Docker or Kubernetes, in QEMU
    Guest {
        #[arg(required = true)]
        scenarios: Vec<vm::host::GuestScenario>,
        /// Install the package that `cargo xtask dist` has made
        #[arg(long)]
        dist: bool,
    },
    /// Make the release files, in target/dist
    Dist {
        /// Then install each of them outside the checkout, and record with it
        #[arg(long)]
        test: bool,
    },
    /// Fuzz each parser in turn
    Fuzz {
        /// Fuzz only this parser, named as its folder in fuzz/inputs
        parser: Option<String>,
        /// How long to fuzz each parser
        #[arg(long, default_value_t = 60)]
        seconds: u32,
        /// How many parsers to fuzz at once
        #[arg(long, default_value_t = 1)]
        jobs: usize,
    },
    /// Type-check everything for macOS
    Apple,
    /// Measure what recording costs, beside a bare run and peers
    Bench {
        /// Run only the benchmark of this name
        name: Option<String>,
        /// For `attribution`: run only the set-ups that have all these words, such as `codex proxy`
        ///
        /// `-WORD` leaves set-ups out, and a comma starts another choice. `short` runs the tests'
        /// small workload, `no-job` leaves out the 100 s job, and `keep` saves each run's files and
        /// faults in target/testing/attribution.
        #[arg(last = true, requires = "name")]
        words: Vec<String>,
    },
}

fn main() -> Result<ExitCode> {
    let task = Task::parse();
    let shell = Shell::new()?;
    shell.change_dir(workspace::root());
    match task {
        Task::Build => {
            workspace::build(&shell)?;
        }
        Task::Probes { check: true } => probes::check_rebuild(&shell)?,
        Task::Probes { check: false } => probes::rebuild(&shell)?,
        Task::Load => {
            let mut load = workspace::as_root(&workspace::build(&shell)?, &[]);
            return Err(load.arg("load").exec().into());
        }
        Task::Demo => return demo::demo(&shell),
        Task::Run { command } => {
            return demo::record(&workspace::build(&shell)?, "xtask-run", &command);
        }
        Task::Test { heavy, all, filter } => {
            let run = match (all, heavy) {
                (true, _) => test::all,
                (_, true) => test::heavy,
                _ => test::ordinary,
            };
            run(&shell, filter.as_deref())?
        }
        Task::Vm { kernels, filter } => vm::run(&shell, &kernels, filter.as_deref())?,
        Task::Guest { scenarios, dist } => test::on_real_host(&shell, &scenarios, dist)?,
        Task::Dist { test } => {
            dist::make(&shell)?;
            if test {
                test::end_to_end(&shell, &[test::INSTALL])?;
            }
        }
        Task::Fuzz {
            parser,
            seconds,
            jobs,
        } => fuzz::run(&shell, parser.as_deref(), seconds, jobs)?,
        Task::Apple => apple::check(&shell)?,
        Task::Bench { name, words } => {
            let mut arguments = vec!["benchmark", name.as_deref().unwrap_or_default()];
            arguments.extend(words.iter().map(String::as_str));
            test::end_to_end(&shell, &arguments)?
        }
    }
    Ok(ExitCode::SUCCESS)
}
