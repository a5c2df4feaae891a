//! What a guest boots: a kernel, and a file system in memory that holds the suite.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use xshell::{Shell, cmd};

use super::debian::{Archive, PackageSelection};
use super::kernel::{Architecture, Kernel};
use crate::{tools, workspace};

const PACKAGES: &[&str] = &[
    "busybox-static",
    "libc6",
    "libc-bin",
    "libgcc-s1",
    "libcap-ng0",
    "util-linux",
];
/// What is taken from them.
const FILES: [&str; 4] = ["bin/busybox", "lib", "usr/bin/getent", "usr/bin/setpriv"];

pub struct Image {
    /// As `uname -r` gives it.
    pub release: String,
    pub architecture: Architecture,
    pub kernel: PathBuf,
    pub initramfs: NamedTempFile,
}

impl Image {
    pub fn assemble(
        shell: &Shell,
        archive: &mut Archive,
        kernel: Kernel,
        programs: &Path,
        skipped: &[String],
    ) -> Result<Image> {
        tools::require(&[("cpio", "cpio")])?;
        let architecture = kernel.architecture();
        let linux = archive.unpack(
            architecture,
            PackageSelection::Metapackage(kernel.metapackage()),
        )?;
        let userland = archive.unpack(architecture, PackageSelection::Only(PACKAGES))?;
        let kernel = find(shell, &linux, "vmlinuz-*")?;
        let release = kernel
            .to_string_lossy()
            .rsplit("vmlinuz-")
            .next()
            .unwrap_or_default()
            .to_owned();

        let folder = shell.create_dir(workspace::target().join("vm"))?;
        let staging = tempfile::tempdir_in(&folder)?;
        let root = staging.path();
        {
            let _folder = shell.push_dir(&userland);
            let loader = shell.path_exists("lib64").then_some("lib64");
            cmd!(
                shell,
                "cp --archive --parents {FILES...} {loader...} {root}"
            )
            .quiet()
            .run()?;
        }
        let overlay = find(shell, &linux, "overlay.ko*")?;
        cmd!(
            shell,
            "cp {programs}/sandtrail {programs}/e2e {root}/usr/bin"
        )
        .quiet()
        .run()?;
        shell.copy_file(overlay, root)?;
        shell.write_file(
            root.join("arguments"),
            skipped
                .iter()
                .map(|name| format!("--skip={name}\n"))
                .collect::<String>(),
        )?;
        shell.write_file(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
        // Some tests run as other users, whatever the host's umask.
        cmd!(shell, "chmod -R a+rX {root}").quiet().run()?;

        let initramfs = NamedTempFile::new_in(folder)?;
        let _folder = shell.push_dir(root);
        let output = initramfs.path();
        let names = cmd!(shell, "find .").read()?;
        cmd!(
            shell,
            "cpio --create --quiet --format=newc --owner=0:0 -O {output}"
        )
        .stdin(names + "\n")
        .quiet()
        .run()?;
        Ok(Image {
            release,
            architecture,
            kernel,
            initramfs,
        })
    }
}

fn find(shell: &Shell, folder: &Path, pattern: &str) -> Result<PathBuf> {
    let found = cmd!(shell, "find {folder} -type f -name {pattern}").read()?;
    found
        .lines()
        .next()
        .map(PathBuf::from)
        .with_context(|| format!("{} has no {pattern}", folder.display()))
}
