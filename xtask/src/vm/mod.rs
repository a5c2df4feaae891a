//! The kernel suite on other kernels, each in a QEMU guest.

mod cross;
mod debian;
pub mod host;
mod image;
mod kernel;
mod qemu;
mod selection;
mod verdict;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xshell::Shell;

pub use self::debian::Archive;
use self::image::Image;
use self::kernel::Architecture;
pub use self::kernel::Kernel;
use self::qemu::Qemu;
use crate::{test, workspace};

const GUESTS_AT_ONCE: usize = 2;

/// Runs the suite on these kernels, or on all if none is named.
pub fn run(shell: &Shell, kernels: &[Kernel], filter: Option<&str>) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the virtual machines need an x86-64 host"
    );
    let native = test::build_suite(shell)?;
    let skipped = selection::skipped(shell, &native, filter)?;
    let mut archive = Archive::new(shell);
    let qemu = Qemu::fetch(&mut archive)?;
    let mut images = Vec::new();
    for &kernel in Kernel::value_variants()
        .iter()
        .filter(|kernel| kernels.is_empty() || kernels.contains(kernel))
    {
        let programs = match kernel.architecture() {
            Architecture::Amd64 => native.clone(),
            Architecture::Arm64 => cross::build_for_arm64(shell)?,
        };
        images.push(Image::assemble(
            shell,
            &mut archive,
            kernel,
            &programs,
            &skipped,
        )?);
    }

    let waiting = Mutex::new(images.iter());
    let failed = Mutex::new(Vec::new());
    let next = || waiting.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..GUESTS_AT_ONCE {
            scope.spawn(|| {
                while let Some(image) = next() {
                    if !passes(&qemu, image) {
                        failed
                            .lock()
                            .expect("nothing panics under the lock")
                            .push(image.release.as_str());
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().expect("nothing panics under the lock");
    ensure!(
        failed.is_empty(),
        "the kernel suite failed on {}",
        failed.join(" and ")
    );
    Ok(())
}

/// Boots one guest, and prints how it went.
fn passes(qemu: &Qemu, image: &Image) -> bool {
    let release = &image.release;
    let log = log_of(image);
    let started = Instant::now();
    println!("Linux {release}: running; its console is {}", log.display());
    let ended = qemu::with_one_retry(&log, || qemu.boot(image, &log));
    let console = String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).replace('\r', "");
    let outcome = ended.and_then(|()| verdict::passed(&console));
    let seconds = started.elapsed().as_secs();
    match &outcome {
        Ok(count) => println!("Linux {release}: {count} passed in {seconds} s"),
        Err(error) => println!("{console}\nLinux {release}: FAILED after {seconds} s: {error:#}"),
    }
    outcome.is_ok()
}

fn log_of(image: &Image) -> PathBuf {
    workspace::target().join(format!("vm/{}.log", image.release))
}
