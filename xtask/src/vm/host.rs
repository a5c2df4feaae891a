//! The daemon on a real host: scenarios from `tests/guest`, in a guest with systemd and Docker.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use super::Archive;
use super::kernel::Architecture;
use super::qemu::{self, Qemu};
use crate::{agents, dist, tools, workspace};

/// The release that the upgrade starts from.
const OLD_RELEASE: &str = "4e155be";
const KUBERNETES: &[&str] = &["etcd", "kubernetes=1.34"];
const KUBERNETES_PROGRAMS: [&str; 6] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum GuestScenario {
    /// The unit, its config, Docker and DarkShell's nesting
    Host,
    /// Real Claude Code in a container
    Agent,
    /// An upgrade of the package, a restart of Docker and a reboot
    Upgrade,
    /// The DaemonSet on a one-node cluster. It needs the static binary
    Kubernetes,
}

/// Builds the guest's disk if the cache has none, and returns its folder.
pub fn machine(shell: &Shell) -> Result<PathBuf> {
    let script = workspace::root().join("tests/guest/build.sh");
    let mut hasher = DefaultHasher::new();
    fs::read(&script)?.hash(&mut hasher);
    let folder =
        shell.create_dir(workspace::cache()?.join(format!("guest-{:016x}", hasher.finish())))?;
    if !folder.join("disk").exists() {
        tools::require(&[("debootstrap", "debootstrap"), ("mke2fs", "e2fsprogs")])?;
        eprintln!("building a guest with systemd and Docker");
        // In a mount namespace of its own, a failed build leaves nothing mounted.
        let status = workspace::as_root(Path::new("unshare"), &[])
            .args(["--mount", "--propagation", "private", "bash"])
            .args([&script, &folder])
            .status()?;
        ensure!(status.success(), "the guest could not be built");
    }
    Ok(folder)
}

/// Runs each scenario in a fresh guest, with this package.
pub fn run(shell: &Shell, scenarios: &[GuestScenario], package: &Path) -> Result<()> {
    let machine = machine(shell)?;
    let qemu = Qemu::fetch(&mut Archive::new(shell))?;
    for &scenario in scenarios {
        let name = format!("{scenario:?}").to_lowercase();
        let folder = workspace::target().join("vm").join(&name);
        shell.remove_path(&folder)?;
        let job = shell.create_dir(folder.join("job"))?;
        cmd!(shell, "cp -R tests/guest/. docs/recipes.md {job}")
            .quiet()
            .run()?;
        shell.copy_file(job.join(format!("{name}.sh")), job.join("job"))?;
        shell.copy_file(package, job.join("sandtrail.deb"))?;
        add_files(shell, scenario, &job)?;
        cmd!(shell, "tar -C {job} -cf {folder}/job.tar .")
            .quiet()
            .run()?;
        shell.remove_path(&job)?;

        println!(
            "guest {name}: running; its output is {}/output",
            folder.display()
        );
        let started = Instant::now();
        let ended = qemu::with_one_retry(&folder.join("console"), || {
            shell.remove_path(folder.join("output"))?;
            boot(&qemu, scenario, &machine, &folder)
        });
        shell.remove_path(folder.join("job.tar"))?;
        let read = |file: &str| {
            String::from_utf8_lossy(&fs::read(folder.join(file)).unwrap_or_default()).into_owned()
        };
        print!("{}", read("output"));
        if read("status").is_empty() {
            print!("{}", read("console"));
        }
        ended?;
        ensure!(
            read("status").trim() == "0",
            "the guest's scenario {name} failed"
        );
        println!("guest {name}: passed in {} s", started.elapsed().as_secs());
    }
    Ok(())
}

fn add_files(shell: &Shell, scenario: GuestScenario, job: &Path) -> Result<()> {
    if matches!(scenario, GuestScenario::Agent | GuestScenario::Kubernetes) {
        shell.copy_file(agents::claude_code(shell)?, job.join("claude"))?;
        shell.copy_file("tests/programs/scripted_model.py", job)?;
    }
    if scenario == GuestScenario::Upgrade {
        shell.copy_file(old_package(shell)?, job.join("old.deb"))?;
    }
    if scenario == GuestScenario::Kubernetes {
        let installed =
            tools::conda(shell, KUBERNETES)?.context("install micromamba, then try again")?;
        let programs = shell.create_dir(job.join("kubernetes"))?;
        for name in KUBERNETES_PROGRAMS {
            shell.copy_file(installed.join("bin").join(name), &programs)?;
        }
        cmd!(shell, "cp deploy/Containerfile deploy/daemonset.yaml {job}")
            .quiet()
            .run()?;
    }
    Ok(())
}

/// The old release with its own unit and config. It is not optimised, since it runs only briefly.
fn old_package(shell: &Shell) -> Result<PathBuf> {
    let folder = workspace::cache()?.join(format!("release-{OLD_RELEASE}"));
    let package = folder.join("sandtrail.deb");
    if !package.exists() {
        let source = shell.create_dir(folder.join("source"))?;
        cmd!(
            shell,
            "git archive --output {folder}/source.tar {OLD_RELEASE}"
        )
        .run()?;
        let _source = shell.push_dir(&source);
        cmd!(shell, "tar -xf ../source.tar").run()?;
        cmd!(
            shell,
            "cargo build --locked --target-dir target --config profile.dev.debug=false"
        )
        .run()?;
        let built = dist::package_of(shell, &source.join("target/debug/sandtrail"), &folder)?;
        fs::rename(built, &package)?;
        shell.remove_path(&source)?;
    }
    Ok(package)
}

fn boot(qemu: &Qemu, scenario: GuestScenario, machine: &Path, folder: &Path) -> Result<()> {
    // Claude Code needs the newer instructions, which are slower to emulate.
    let (processor, cores, memory) = match scenario {
        GuestScenario::Host | GuestScenario::Upgrade => {
            ("qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt", "2", "2G")
        }
        GuestScenario::Agent | GuestScenario::Kubernetes => ("max,la57=off", "2", "5G"),
    };
    let (machine, folder_name) = (machine.display(), folder.display());
    let mut command = qemu.emulator(Architecture::Amd64)?;
    command.args(["-cpu", processor, "-smp", cores, "-m", memory]);
    if scenario != GuestScenario::Upgrade {
        command.arg("-no-reboot");
    }
    let options = [
        ("-kernel", format!("{machine}/kernel")),
        ("-initrd", format!("{machine}/initrd")),
        (
            "-append",
            "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off".into(),
        ),
        (
            "-drive",
            format!("file={machine}/disk,format=raw,if=virtio,snapshot=on"),
        ),
        (
            "-drive",
            format!("file={folder_name}/job.tar,format=raw,if=virtio,readonly=on"),
        ),
        ("-device", "virtio-rng-pci".into()),
        ("-device", "virtio-serial-pci".into()),
        (
            "-chardev",
            format!("file,id=output,path={folder_name}/output,append=on"),
        ),
        (
            "-device",
            "virtserialport,chardev=output,name=output".into(),
        ),
        (
            "-chardev",
            format!("file,id=status,path={folder_name}/status"),
        ),
        (
            "-device",
            "virtserialport,chardev=status,name=status".into(),
        ),
    ];
    for (option, value) in options {
        command.arg(option).arg(value);
    }
    command.env("TMPDIR", folder);
    qemu::run_to_end(command, File::create(folder.join("console"))?)
}
