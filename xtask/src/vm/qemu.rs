//! QEMU, in software emulation.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::debian::{Archive, PackageSelection};
use super::image::Image;
use super::kernel::Architecture;

const TIME_LIMIT: Duration = Duration::from_mins(30);

pub struct Qemu {
    root: PathBuf,
}

impl Qemu {
    /// Unpacked with all its libraries, since installing it makes apt remove the tools of any other
    /// version.
    pub fn fetch(archive: &mut Archive) -> Result<Qemu> {
        let packages = PackageSelection::WithDependencies(&["qemu-system-x86", "qemu-system-arm"]);
        Ok(Qemu {
            root: archive.unpack(Architecture::Amd64, packages)?,
        })
    }

    /// Runs a guest until it powers off or panics, and writes its console to `log`.
    pub fn boot(&self, image: &Image, log: &Path) -> Result<()> {
        run_to_end(self.command(image)?, File::create(log)?)
    }

    /// QEMU with no network device, and with its console on standard output.
    pub fn emulator(&self, architecture: Architecture) -> Result<Command> {
        let (program, machine) = match architecture {
            Architecture::Amd64 => ("qemu-system-x86_64", "q35"),
            Architecture::Arm64 => ("qemu-system-aarch64", "virt"),
        };
        let libraries = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"]
            .map(|folder| self.root.join(folder));
        // The C library works only with its own loader.
        let mut command = Command::new(libraries[0].join("ld-linux-x86-64.so.2"));
        command
            .arg("--library-path")
            .arg(env::join_paths(&libraries)?)
            .arg(self.root.join("usr/bin").join(program));
        command.env("QEMU_MODULE_DIR", libraries[1].join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(self.root.join(firmware));
        }
        command.args([
            "-nodefaults",
            "-no-user-config",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
        ]);
        command.args(["-accel", "tcg", "-machine", machine]);
        Ok(command)
    }

    fn command(&self, image: &Image) -> Result<Command> {
        let (processor, console) = match image.architecture {
            Architecture::Amd64 => ("qemu64", "ttyS0"),
            Architecture::Arm64 => ("cortex-a72", "ttyAMA0"),
        };
        let mut command = self.emulator(image.architecture)?;
        command.args(["-cpu", processor, "-smp", "2", "-m", "2G", "-no-reboot"]);
        command
            .arg("-kernel")
            .arg(&image.kernel)
            .arg("-initrd")
            .arg(image.initramfs.path());
        command.arg("-append").arg(format!(
            "console={console} quiet panic=-1 oops=panic mitigations=off"
        ));
        Ok(command)
    }
}

pub fn run_to_end(mut command: Command, log: File) -> Result<()> {
    let mut guest = command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .context("cannot start QEMU")?;
    let deadline = Instant::now() + TIME_LIMIT;
    while Instant::now() < deadline {
        if let Some(status) = guest.try_wait()? {
            ensure!(status.success(), "QEMU ended with {status}");
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    guest.kill()?;
    guest.wait()?;
    bail!("the guest gave no verdict in time")
}

/// Boots once more if the guest died of a fault of the emulator. Linux patches its running code by
/// way of a breakpoint, and now and then an emulated core still runs one that has been removed.
pub fn with_one_retry(console: &Path, boot: impl Fn() -> Result<()>) -> Result<()> {
    let ended = boot();
    let text = fs::read(console).unwrap_or_default();
    if !String::from_utf8_lossy(&text).contains("Oops: int3") {
        return ended;
    }
    println!("QEMU ran a breakpoint that the kernel had removed; booting again");
    boot()
}
