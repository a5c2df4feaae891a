//! The release files: a tarball and, on Linux, a Debian package. There the binary is static.

use std::env::consts::{ARCH, OS};
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{probes, toolchain, tools, workspace, zig};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/sandtrail"),
    ("fish", "fish/vendor_completions.d/sandtrail.fish"),
    ("zsh", "zsh/vendor-completions/_sandtrail"),
];
/// Installing starts no recording, and an upgrade restarts one that is running.
const SCRIPTS: [(&str, &str); 3] = [
    (
        "postinst",
        "systemctl daemon-reload; systemctl try-restart sandtrail",
    ),
    (
        "prerm",
        "[ \"$1\" != remove ] || systemctl disable --now sandtrail",
    ),
    ("postrm", "systemctl daemon-reload"),
];

pub fn folder() -> PathBuf {
    workspace::target().join("dist")
}

pub fn make(shell: &Shell) -> Result<()> {
    probes::check_stamp()?;
    let folder = folder();
    let binary = if OS == "linux" {
        build_static(shell)?
    } else {
        workspace::build(shell)?
    };
    shell.remove_path(&folder)?;
    let tree = folder.join("tree");
    install_tree(shell, &binary, &tree)?;
    let tarball = folder.join(format!("sandtrail-{VERSION}-{ARCH}-{OS}.tar.gz"));
    // Unpacked by root, it must not hand /usr/local to whoever built it.
    let as_root: &[&str] = if OS == "linux" {
        &["--owner=0", "--group=0"]
    } else {
        &["--uid=0", "--gid=0"]
    };
    cmd!(shell, "tar -czf {tarball} {as_root...} -C {tree} bin share").run()?;
    if OS == "linux" {
        package(shell, &tree, &folder, "xz")?;
    }
    Ok(())
}

/// The package that [`make`] leaves.
pub fn package_path() -> PathBuf {
    package_in(&folder())
}

/// The same package around any binary, with the unit and the config of the shell's folder.
pub fn package_of(shell: &Shell, binary: &Path, folder: &Path) -> Result<PathBuf> {
    let tree = folder.join("tree");
    shell.remove_path(&tree)?;
    install_tree(shell, binary, &tree)?;
    package(shell, &tree, folder, "none")?;
    Ok(package_in(folder))
}

fn package_in(folder: &Path) -> PathBuf {
    folder.join(format!("sandtrail_{VERSION}_{}.deb", debian_architecture()))
}

fn debian_architecture() -> &'static str {
    if ARCH == "aarch64" { "arm64" } else { "amd64" }
}

/// Links against musl, since a static glibc still loads libraries to look up users and hosts.
fn build_static(shell: &Shell) -> Result<PathBuf> {
    let target = format!("{ARCH}-unknown-linux-musl");
    let folder = workspace::target().join("static");
    let [compiler, archiver] = zig::toolchain(shell, &folder, &format!("{ARCH}-linux-musl"))?;
    let name = target.replace('-', "_");
    // The standard library is built from the source that the probes need anyway, so no other
    // download must be had.
    cmd!(shell, "cargo build --release --locked -Zbuild-std --target {target} --target-dir {folder}")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", toolchain::library_source(shell)?)
        .env(
            "RUSTFLAGS",
            "-Clink-self-contained=no -Ctarget-feature=+crt-static -Crelocation-model=static -Cstrip=symbols",
        )
        .env(format!("CARGO_TARGET_{}_LINKER", name.to_uppercase()), &compiler)
        .env(format!("CC_{name}"), &compiler)
        .env(format!("AR_{name}"), archiver)
        .run()?;
    Ok(folder.join(target).join("release/sandtrail"))
}

/// Writes the files as they are installed under `/usr` or `/usr/local`.
fn install_tree(shell: &Shell, binary: &Path, tree: &Path) -> Result<()> {
    shell.copy_file(binary, shell.create_dir(tree.join("bin"))?)?;
    let pages = shell.create_dir(tree.join("share/man/man1"))?;
    let documents = shell.create_dir(tree.join("share/doc/sandtrail"))?;
    cmd!(shell, "{binary} man {pages}").run()?;
    cmd!(shell, "gzip -9nr {pages}").run()?;
    for (name, path) in COMPLETIONS {
        shell.write_file(
            tree.join("share").join(path),
            cmd!(shell, "{binary} completions {name}").read()?,
        )?;
    }
    cmd!(shell, "cp -R README.md CONTRIBUTING.md LICENSE-APACHE LICENSE-MIT dashboards deploy docs {documents}")
        .run()?;
    cmd!(shell, "chmod -R u=rwX,go=rX {tree}").run()?;
    Ok(())
}

fn package(shell: &Shell, tree: &Path, folder: &Path, compression: &str) -> Result<()> {
    tools::require(&[("dpkg-deb", "dpkg")])?;
    let root = shell.create_dir(folder.join("deb"))?;
    cmd!(shell, "cp -R {tree} {root}/usr").run()?;
    let unit = shell
        .read_file("deploy/sandtrail.service")?
        .replace("/usr/local/bin/", "/usr/bin/");
    shell.write_file(root.join("usr/lib/systemd/system/sandtrail.service"), unit)?;
    shell.write_file(
        root.join("usr/share/doc/sandtrail/copyright"),
        shell.read_file("LICENSE-MIT")?,
    )?;
    shell.write_file(
        root.join("etc/sandtrail/config.toml"),
        shell.read_file("deploy/config.toml")?,
    )?;

    let control = root.join("DEBIAN");
    let architecture = debian_architecture();
    let control_file = format!(
        "Package: sandtrail\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: admin\nPriority: optional\n\
         Maintainer: The sandtrail project\nRecommends: ca-certificates, sudo\n\
         Description: flight recorder for AI-agent sandboxes\n \
         Records every process, file and connection, with the tool call that caused it.\n"
    );
    shell.write_file(control.join("control"), control_file)?;
    shell.write_file(control.join("conffiles"), "/etc/sandtrail/config.toml\n")?;
    cmd!(shell, "chmod -R u=rwX,go=rX {root}").run()?;
    for (name, commands) in SCRIPTS {
        let script = format!(
            "#!/bin/sh\nif [ -z \"$DPKG_ROOT\" ] && [ -d /run/systemd/system ]; then {commands}; fi\nexit 0\n"
        );
        shell.write_file(control.join(name), script)?;
        cmd!(shell, "chmod 755 {control}/{name}").run()?;
    }
    cmd!(
        shell,
        "dpkg-deb --root-owner-group -Z{compression} --build {root} {folder}"
    )
    .run()?;
    Ok(shell.remove_path(root)?)
}
